"""Turning a command line into the config of each job, with Hydra's errors put plainly."""

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from hydra import compose, initialize_config_module
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from privarena.errors import UsageError, suggestion

MOST_JOBS = 10_000
_PATHS = ("out", "data.root", "data.file", "data.nodes", "data.edges", "data.anonymized", "ledger")


@dataclass(frozen=True)
class Plan:
    is_sweep: bool
    configs: list[dict[str, Any]]


def quote(text: str) -> str:
    """`text` as an override's value that Hydra takes letter for letter."""
    literal = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    return QuotedString(literal, Quote.single).with_quotes()


def quote_paths(words: Sequence[str]) -> list[str]:
    """Paths such as `people (1).csv` or `données` aren't in Hydra's grammar until they are quoted."""
    quoted = []
    for word in words:
        key, equals, value = word.partition("=")
        if not equals and not word.startswith("~"):
            raise UsageError(f"Expected KEY=VALUE; got {word!r}.")
        if key == "out" and not value:
            raise UsageError("out must name a folder.")
        is_path = key.lstrip("+") in _PATHS and value != "null" and not re.fullmatch(r"""(['"]).*\1""", value)
        quoted.append(f"{key}={quote(value)}" if is_path else word)
    return quoted


def resolve(config: DictConfig) -> dict[str, Any]:
    keys = [str(key) for key in config if key != "hydra"]
    plain = OmegaConf.to_container(OmegaConf.masked_copy(config, keys), resolve=True, throw_on_missing=True)
    assert isinstance(plain, dict)
    return {str(key): value for key, value in plain.items()}


def plan(words: Sequence[str], multirun: bool) -> Plan:
    """The jobs that Hydra's sweeper will launch, composed ahead of it so that all can be checked before any runs."""
    with initialize_config_module("privarena.conf", version_base="1.3"), _plain_errors():
        given = _values(words)
        first = _compose([values[0] for values in given.values()])
        is_sweep = multirun or first.hydra.mode == RunMode.MULTIRUN
        swept = [f"{key}={value}" for key, value in (first.hydra.sweeper.get("params") or {}).items()]
        axes = _values(swept) | given if is_sweep else given
        if not is_sweep and (several := [key for key, values in axes.items() if len(values) > 1]):
            raise UsageError(f"{several[0]} has several values. Add -m to sweep over them.")
        jobs = list(itertools.islice(itertools.product(*axes.values()), MOST_JOBS + 1))
        if len(jobs) > MOST_JOBS:
            raise UsageError(f"A sweep can have {MOST_JOBS:,} jobs at most. Split this one.")
        return Plan(is_sweep, [resolve(_compose(job)) for job in jobs])


def _values(words: Sequence[str]) -> dict[str, list[str]]:
    axes = {}
    for override in OverridesParser.create().parse_overrides(list(words)):
        key = override.get_key_element()
        if not override.is_sweep_override():
            axes[key] = [str(override.input_line)]
        elif override.is_discrete_sweep():
            axes[key] = [f"{key}={one}" for one in itertools.islice(override.sweep_string_iterator(), MOST_JOBS + 1)]
        if not axes.get(key):
            raise UsageError(f"{override.input_line} gives no list of values to sweep over.")
    return axes


def _compose(words: Sequence[str]) -> DictConfig:
    try:
        return compose("config", list(words), return_hydra_config=True)
    except HydraException as error:
        if not (unknown := re.match(r"Could not override '([^']+)'", str(error))):
            raise
        others = [word for word in words if not word.startswith(f"{unknown[1]}=")]
        if len(others) == len(words):
            raise
        known = resolve(_compose(others))
        group = known.get(unknown[1].partition(".")[0])
        where = f" for {unknown[1].partition('.')[0]}={group.get('name')}" if isinstance(group, dict) else ""
        parent, _, leaf = unknown[1].rpartition(".")
        siblings = {
            key.rpartition(".")[2]: key for key in [*known, *flatten(known)] if key.rpartition(".")[0] == parent
        }
        hint = suggestion(leaf, siblings).replace("mean ", f"mean {parent}." if parent else "mean ")
        if parent and leaf in known:
            hint = f" Set {leaf} itself, which reaches each {parent} that has it."
        hint = hint or f" `privarena run --cfg` lists the keys{f'; +{unknown[1]}=... adds one' if parent else ''}."
        raise UsageError(f"Unknown key {unknown[1]}{where}.{hint}") from error


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in config.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value})
    return flat


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        raise UsageError(
            f"Unknown {group or 'config'} {name!r}. Choose from: {', '.join(error.options or [])}. "
            f"One of your own goes in DIR/{group}/{name}.yaml, with --config-dir DIR."
        ) from error
    except OverrideParseException as error:
        raise UsageError(f"Can't read {error.override!r}. Write KEY=VALUE, with odd characters in 'quotes'.") from error
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise UsageError(" ".join(str(error).split("\n\n")[0].split())) from error
