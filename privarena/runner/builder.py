"""Building a job's task, model, defense and attack from its config."""

import inspect
import json
import os
import pkgutil
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from filelock import FileLock
from hydra.errors import InstantiationException
from hydra.utils import instantiate

from privacy.errors import PrivacyError, install
from privacy.files import write_text
from privarena import legacy, settings, tasks
from privarena.api import Attack, Defense, Remake, Setup, Task
from privarena.attacks.references import References
from privarena.data import scattering
from privarena.data.bias import Bias
from privarena.data.split import Split
from privarena.errors import NotApplicableError, UsageError
from privarena.results import name_of, plain, read_versioned
from privarena.runner import identity
from privarena.settings import escaped

_EXTRAS = {"rdkit": "graph", "torch_geometric": "graph", "networkx": "graph", "transformers": "text"}
_EXTRAS |= dict.fromkeys(["presidio_analyzer", "spacy", "tldextract"], "presidio")
_WRITTEN = re.compile("(^|_)(name|target|ledger|log|out|output|save|cache)s?(_|$)")
_TABLE = "privarena.data.encoding.table"
_SPLIT = [field.name for field in fields(Split)]
_baselines: dict[str, dict[str, Any]] = {}  # by a hash of all that decides them


class Builder:
    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config
        self.title = " ".join(name_of(config[group]) for group in ("data", "model", "defense"))

    @cached_property
    def source(self) -> Any:
        data = self._config["data"]
        is_told = data.get("task") == "regression" and data.get("_target_") == _TABLE  # how to read its label
        left_out = _SPLIT if is_told else [*_SPLIT, "task"]
        return _source(json.dumps({key: value for key, value in data.items() if key not in left_out}))

    @cached_property
    def task(self) -> Task:
        """From the function that `data.task` names: a module of `privarena.tasks`, or a `_target_`."""
        config, named = self._config, self._config["data"].get("task") or getattr(self.source, "task", None)
        with _blaming(f"device={config['device']} can't be used"):
            device = torch.zeros(1, device=config["device"]).device
        if not isinstance(named, dict):
            shipped = [one.name for one in pkgutil.iter_modules(tasks.__path__) if not one.ispkg]
            if named not in shipped:
                raise UsageError(f"data.task must be one of {', '.join(shipped)}, or have a _target_; got {named!r}.")
            named = {"_target_": f"privarena.tasks.{named}.build"}
        sizes = {key: value for key, value in config["data"].items() if key in _SPLIT}
        setup = Setup(
            self.source,
            sizes,
            partial(_new_model, config),
            config["seed"],
            device,
            self.title,
            Path(config["out"], "store"),
            config["model"],
        )
        with _blaming(f"data={name_of(config['data'])} doesn't suit its task"):
            return _build("data.task", named | {"_partial_": True})(setup)

    @cached_property
    def defense(self) -> Defense:
        return self._defense(self._config["defense"])

    @cached_property
    def attack(self) -> Attack | None:
        config = self._config["attack"]
        return legacy.attack(_build("attack", config), References) if config.keys() - {"name"} else None

    def files(self) -> list[Path]:
        """Those that the defense says it reads, and any that a setting of a user's own part names."""
        named = [path for group in ("model", "defense") for path in _paths_in(self._config[group])]
        named = [path for path in named if not Path(self._config["out"]).resolve().is_relative_to(path.resolve())]
        declared = legacy.defense(_build("defense", self._config["defense"])).files()
        return sorted({Path(path).expanduser().resolve() for path in (*named, *declared)})

    def remake(self, release: str, folder: Path, released: Task | None = None) -> Remake | None:
        public = (released or self.task).with_training_data(None) if self.attack else None
        if self.attack is None or not self.defense.repeatable or public is None:
            return None
        unledgered = self._defense(settings.unledgered(self._config)["defense"])
        task, seed = replace(public, release=release, release_of=_not_again), self._config["insecure_noise_seed"]
        return Remake(unledgered, task, self.attack.reads, folder, seed)

    def baseline(self) -> dict[str, Any]:
        """Made once for each data set, split and model, and kept beside the releases."""
        config = self._config
        key = identity.digest(config, ("data", "model", "seed", "epochs"), self.source.fingerprint, [])
        if not config.get("baseline") or not self.task.measure:
            return {}
        (folder := Path(config["out"], "baselines")).mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f"{key}.lock"):
            if not (path := folder / f"{key}.json").exists():
                _baselines[key] = _baselines.get(key) or self.task.baseline(config["epochs"]) or {}
                write_text(path, json.dumps({"format": 1, **plain(_baselines[key], "The baseline")}))
            return read_versioned(path, 1)

    @property
    def misfit(self) -> str | None:
        """Why these parts make no sense together, if they don't."""
        if not self._suit_the_task:
            return f"data={name_of(self._config['data'])} holds {self.task.holds}."
        if self.attack is not None and self.attack.reads not in self.defense.makes:
            makes = " or ".join(filter(self.task.accepts, self.defense.makes))
            return f"The attack reads a release of the kind {self.attack.reads}, and the defense releases {makes}."
        if self.attack is not None and self.attack.needs_remake and self.remake("", Path()) is None:
            return "The attack trains reference models with the defense, and this one's release can't be made again."
        return None

    @property
    def _suit_the_task(self) -> bool:
        accepts = self.task.accepts
        return any(map(accepts, self.defense.makes)) and (self.attack is None or accepts(self.attack.reads))

    def check(self) -> None:
        """A sweep's seeds and attacks change nothing that a defense checks, so each defense is checked once."""
        if self._suit_the_task:
            _check("defense", json.dumps(self._config | {"seed": 0, "trial": 0, "attack": {}}))
            if self.attack is not None and not self.misfit:
                _check("attack", json.dumps(self._config | {"seed": 0, "trial": 0}))

    def _defense(self, config: dict[str, Any]) -> Defense:
        if config.get("_target_") == settings.NO_DEFENSE:
            config = config | {"_target_": "privarena.defenses.training.NoDefense"}
        return legacy.defense(_build("defense", config)).on(self.task)


def _new_model(config: dict[str, Any], /, **offered: Any) -> torch.nn.Module:
    factory = _build("model", config["model"] | {"_partial_": True})
    wanted = inspect.signature(factory).parameters.keys() - factory.keywords.keys()
    with torch.random.fork_rng([]), _blaming(f"model={name_of(config['model'])} can't be built"):
        torch.default_generator.manual_seed(config["seed"])
        return factory(**{key: value for key, value in offered.items() if key in wanted}).to(config["device"])


def _not_again(name: str) -> NoReturn:
    raise NotApplicableError(
        f"This attack needs reference models, and the defense builds on the release of its {name}."
    )


def _paths_in(value: Any, is_own: bool = False) -> list[Path]:
    """Among the settings of a user's own parts. One that is named like an output, as `log_file`, doesn't count."""
    if isinstance(value, dict):
        is_own = (
            str(value["_target_"]).partition(".")[0] not in ("torch", "privarena") if "_target_" in value else is_own
        )
        value = [one for key, one in value.items() if not _WRITTEN.search(str(key))]
    if isinstance(value, list):
        return [path for one in value for path in _paths_in(one, is_own)]
    return [Path(value)] if is_own and isinstance(value, str) and os.path.exists(value) else []


def forget() -> None:
    """Read the data afresh from here on: its files may have changed since this process's last command."""
    _source.cache_clear()
    _check.cache_clear()


@lru_cache(maxsize=4)
def _source(config: str) -> Any:
    bias = (own := json.loads(config)).pop("bias", None)
    kind = own.pop("features", None)
    source = _build("data", own)
    with _blaming("data.bias can't be used"):
        source = source if bias is None else Bias(**bias).apply(source)
    with _blaming("data.features can't be used"):
        return source if kind is None else scattering.features(source, kind)


@lru_cache(maxsize=1024)
def _check(part: str, config: str) -> None:
    builder = Builder(json.loads(config))
    with _blaming(f"{builder.title} can't run"):
        getattr(builder, part).check(builder.task)


def _build(group: str, config: dict[str, Any]) -> Any:
    if "_target_" not in config:
        raise UsageError(f"{group}={name_of(config)} has no _target_ to say what builds it.")
    with _blaming(f"{group}={name_of(config)} can't be built"):
        return instantiate(_literal({key: value for key, value in config.items() if key != "name"}), _convert_="all")


def _literal(value: Any) -> Any:
    """The config is resolved already, and `instantiate` must not take a path's ${...} for an interpolation."""
    if isinstance(value, dict):
        ours = str(settings.essence(value).get("_target_")).startswith(
            "privarena.training."
        )  # nested, as unlearning's is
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
