"""Building a job's data, model, defense and attack from its config."""

import hashlib
import inspect
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, cast

import torch
from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate

from privacy.errors import PrivacyError, install
from privarena.data import scattering
from privarena.data.bias import Bias
from privarena.data.records import Source
from privarena.data.split import Split
from privarena.errors import NotApplicableError, UsageError
from privarena.language.data import Sequences
from privarena.language.objective import NextToken
from privarena.overrides import escaped
from privarena.parts import LANGUAGE_MODEL, Attack, Defense, Task
from privarena.references import References
from privarena.results import name_of
from privarena.text.corpora import Corpus
from privarena.text.defenses import TextTask, Unchanged
from privarena.training import Training

_EXTRAS = {"rdkit": "graph", "torch_geometric": "graph", "networkx": "graph", "transformers": "text"}
_EXTRAS |= dict.fromkeys(["presidio_analyzer", "spacy", "tldextract"], "presidio")
_KINDS = {"model": "a model", "gradient": "a gradient"}
_SPLIT = [field.name for field in fields(Split)]


class Assembly:
    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config

    @cached_property
    def source(self) -> Any:
        """A `Source` of records, or a `Corpus` of texts."""
        return _source(json.dumps({key: value for key, value in self._config["data"].items() if key not in _SPLIT}))

    @cached_property
    def defense(self) -> Defense:
        defense = _build("defense", self._config["defense"])
        return cast(Defense, Unchanged()) if type(defense) is Training and self._is_text else defense

    @cached_property
    def attack(self) -> Attack | None:
        return _build("attack", self._config["attack"]) if self._config["attack"].keys() - {"name"} else None

    @cached_property
    def task(self) -> Any:
        config = self._config
        split = Split(**{key: value for key, value in config["data"].items() if key in _SPLIT})
        with _blaming(f"device={config['device']} can't be used"):
            device = torch.zeros(1, device=config["device"]).device
        title = " ".join(name_of(config[group]) for group in ("data", "model", "defense"))
        if self._is_text:
            return TextTask(self.source, Path(config["out"], "store", "answers.sqlite"), config["device"], title)
        if isinstance(self.source, Sequences):
            sequences = self.source.split(split, config["seed"])
            return Task(
                sequences, self._new_model, config["seed"], device, title, source=self.source, objective=NextToken()
            )
        if config["data"].get("bias") and not split.held_out:
            raise UsageError(
                "data.bias needs data.held_out: the test set isn't biased, so it can't supply non-members."
            )
        data = split.apply(self.source, config["seed"])
        return Task(data, self._new_model, config["seed"], device, title, source=self.source)

    def attackers_task(self, release: str, folder: Path) -> Any:
        if self._is_text:
            return self.task
        config = self._config["defense"]
        unledgered = _build("defense", config | dict.fromkeys(config.keys() & {"ledger", "budget"}))
        return replace(
            self.task,
            references=References(
                unledgered, replace(self.task, release=release), folder, self._config["insecure_noise_seed"]
            ),
        )

    @property
    def misfit(self) -> str | None:
        """Why these parts make no sense together, if they don't."""
        if self._mixes_text:
            kind = "texts. Use attack=attribute, with a defense for texts such as adversarial or presidio"
            other = "records, and a part is for texts. Try data=authors"
            return f"data={name_of(self._config['data'])} holds {kind if self._is_text else other}."
        if self._mixes_language:
            kind = "sequences for a language model. Use attack=extraction, with defense=none, dp_sgd, disk or unlearn"
            other = "records, and a part is for language models. Try data=arithmetic or data=lines"
            return f"data={name_of(self._config['data'])} holds {kind if self.task.objective else other}."
        if self.attack is not None and self.attack.reads not in self.defense.makes:
            return (
                f"The attack reads {_KINDS.get(self.attack.reads, self.attack.reads)}, and the defense releases "
                f"{' or '.join(_KINDS.get(kind, kind) for kind in self.defense.makes if kind != LANGUAGE_MODEL)}."
            )
        return None

    @property
    def _is_text(self) -> bool:
        return isinstance(self.source, Corpus)

    @property
    def _mixes_text(self) -> bool:
        return any(("text" in own) != self._is_text for own in self._kinds)

    @property
    def _mixes_language(self) -> bool:
        if isinstance(self.source, Sequences):
            return any(LANGUAGE_MODEL not in own for own in self._kinds)
        return (LANGUAGE_MODEL,) in self._kinds

    @property
    def _kinds(self) -> list[tuple[str, ...]]:
        return [tuple(self.defense.makes), *([(self.attack.reads,)] if self.attack else [])]

    def check(self) -> None:
        """A sweep's seeds and attacks change nothing that a defense checks, so each defense is checked once."""
        if self._mixes_text or self._mixes_language:
            return
        _check("defense", json.dumps(self._config | {"seed": 0, "trial": 0, "attack": {}}))
        if self.attack is not None and not self.misfit:
            _check("attack", json.dumps(self._config | {"seed": 0, "trial": 0}))

    def _new_model(self) -> torch.nn.Module:
        factory = _build("model", self._config["model"] | {"_partial_": True})
        offered = {"shape": self.source.records.shape, "classes": self.source.classes}
        wanted = inspect.signature(factory).parameters.keys() - factory.keywords.keys()
        with torch.random.fork_rng([]), _blaming(f"model={name_of(self._config['model'])} can't be built"):
            torch.default_generator.manual_seed(self._config["seed"])
            return factory(**{key: value for key, value in offered.items() if key in wanted}).to(self._config["device"])


def forget() -> None:
    """Read the data afresh from here on: its files may have changed since this process's last command."""
    _source.cache_clear()
    _check.cache_clear()
    _digests.cache_clear()


@lru_cache(maxsize=4)
def _source(config: str) -> Source:
    bias = (own := json.loads(config)).pop("bias", None)
    kind = own.pop("features", None)
    source = _build("data", own)
    with _blaming("data.bias can't be used"):
        source = source if bias is None else Bias(**bias).apply(source)
    with _blaming("data.features can't be used"):
        return source if kind is None else scattering.features(source, kind)


@lru_cache(maxsize=1024)
def _check(part: str, config: str) -> None:
    assembly = Assembly(json.loads(config))
    with _blaming(f"{assembly.task.title} can't run"):
        getattr(assembly, part).check(assembly.task)


def own_code(config: Any) -> list[str]:
    """A digest of each source file of the user's that a `_target_` names, so that an edit makes a new result."""
    if not isinstance(config, dict):
        return [digest for part in config for digest in own_code(part)] if isinstance(config, list) else []
    found = own_code(list(config.values()))
    if (target := str(config.get("_target_", "torch"))).partition(".")[0] not in ("torch", "privarena"):
        found += _digests(target)
    return found


@cache
def _digests(target: str) -> list[str]:
    """Read once for each command, as the code is imported once: a later edit must not rename the old code's results."""
    found = {}
    with suppress(ImportError, OSError, TypeError, ValueError):  # building it says what is wrong
        own = get_object(target)
        for part in (sys.modules.get(target.rpartition(".")[0]), inspect.unwrap(own)):
            if part is not None:
                found[hashlib.sha256(Path(inspect.getfile(part)).read_bytes()).hexdigest()] = True
    return list(found)


def _build(group: str, config: dict[str, Any]) -> Any:
    if "_target_" not in config:
        raise UsageError(f"{group}={name_of(config)} has no _target_ to say what builds it.")
    with _blaming(f"{group}={name_of(config)} can't be built"):
        return instantiate(_literal({key: value for key, value in config.items() if key != "name"}), _convert_="all")


def _literal(value: Any) -> Any:
    """The config is resolved already, and `instantiate` must not take a path's ${...} for an interpolation."""
    if isinstance(value, dict):
        ours = str(value.get("_target_")).startswith("privarena.training.")  # nested, as unlearning's is
        return {key: _literal(one) for key, one in value.items() if not (ours and key == "name")}
    return escaped(value) if isinstance(value, str) else value


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = error.__cause__ or error if isinstance(error, InstantiationException) else error
        if isinstance(cause, NotApplicableError):
            raise
        if isinstance(cause, UsageError | PrivacyError):
            raise UsageError(str(cause)) from error
        while isinstance(cause, ImportError) and cause.__cause__:  # Hydra wraps the reason in advice
            cause = cause.__cause__
        if isinstance(cause, ImportError) and (name := str(cause.name).partition(".")[0]) in _EXTRAS:
            raise UsageError(f"{what}: it needs {name}. {install(_EXTRAS[name])}") from error
        raise UsageError(f"{what}: {str(cause).splitlines()[0] if str(cause) else repr(cause)}") from error
