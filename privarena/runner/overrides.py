"""Turning a command line into the config of each job, with Hydra's errors put plainly."""

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from hydra import compose, initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from privacy.errors import install
from privarena.errors import UsageError, suggestion
from privarena.settings import flatten
from privarena.settings import quote as quote

MOST_JOBS = 10_000
_NOT_OF_A_JOB = {"hydra", "sweeps"}
# Settings of the shipped defenses that a class from before version 0.3, built on their configs, doesn't take.
_LATER = [("automatic", False), ("basis", "auto"), ("keep_step_length", None), ("class_weight", None)]
_CHOICES = ("optimizer", "max_grad_norm", "clipping", "kappa", "gamma", "keep_step_length", "bands", "average")
_NAMES: tuple[str, ...] = (
    "data.label",
    "data.group",
    "data.column",
    "data.text",
    "data.author",
    "data.anonymized_text",
)
_NAMES += ("attack.sensitive", "about.dataset", "about.owner", "about.purpose", "about.date")
_NAME_LISTS = ("data.drop", "data.classes", "data.columns")
_PATHS = ("out", "data.root", "data.file", "data.nodes", "data.edges", "data.anonymized", "data.schema", "ledger")


@dataclass(frozen=True)
class Plan:
    """With a `sweeper` that chooses its own jobs, `jobs` holds only a first one, to check."""

    is_sweep: bool
    configs: list[dict[str, Any]]
    jobs: list[list[str]]  # the overrides behind each config
    words: list[str]
    launcher: str
    sweeper: str


def job_words(words: Sequence[str]) -> list[str]:
    """Without those that say only where and how a job runs."""
    return [one for one in words if not (one.lstrip("+~").startswith(("hydra.", "hydra/")) or one.startswith("out="))]


def quote_paths(words: Sequence[str], multirun: bool = False) -> list[str]:
    """Paths and names such as `people (1).csv` or `Größe` aren't in Hydra's grammar until they are quoted."""
    quoted = []
    for word in words:
        key, equals, value = word.partition("=")
        if not equals and not word.startswith("~"):
            raise UsageError(f"Expected KEY=VALUE; got {word!r}.")
        if key == "out" and not value:
            raise UsageError("out must name a folder.")
        word = word.replace("data.canaries=", "data.planted=", 1) if key.lstrip("+") == "data.canaries" else word
        name, is_bare = key.lstrip("+"), value != "null" and not re.fullmatch(r"""(['"]).*\1""", value)
        is_plain = re.fullmatch(r"[A-Za-z_]\w*(,[A-Za-z_]\w*)*" if multirun else r"[A-Za-z_]\w*", value, re.ASCII)
        if name in _NAME_LISTS and value != "null" and not re.search(r"""['"]|],\[""", value):
            names = [one.strip() for one in value.removeprefix("[").removesuffix("]").split(",") if one.strip()]
            is_plain = re.fullmatch(r"[\w,\[\] .-]*", value, re.ASCII)
            word = word if is_plain else f"{key}=[{','.join(map(quote, names))}]"
        elif is_bare and (name in _PATHS or (name in _NAMES and not is_plain and not value.startswith("${"))):
            word = f"{key}={quote(value)}"
        quoted.append(word)
    return quoted


def unquoted(word: str) -> str:
    """Undoes `quote_paths`, where that is plain to do."""
    found = re.fullmatch(r"([^=]+)='([^'\\$]+)'", word)
    return f"{found[1]}={found[2]}" if found and found[1] in _PATHS else word


def resolve(config: DictConfig) -> dict[str, Any]:
    config = _job_settings(config) if config.keys() & _NOT_OF_A_JOB else config
    plain = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    raw: Any = OmegaConf.to_container(config)
    assert isinstance(plain, dict)
    if isinstance(defense := plain.get("defense"), dict) and defense.get("automatic", False) is None:
        is_ours = str(defense.get("_target_")).startswith("privarena.")
        defense["automatic"] = is_ours and plain.get("tuning_runs") is None and _leaves_the_choices_open(raw)
    if isinstance(defense := plain.get("defense"), dict) and not str(defense.get("_target_")).startswith("privarena."):
        plain["defense"] = {key: one for key, one in defense.items() if (key, one) not in _LATER}  # a user's own
    if isinstance(defense := plain.get("defense"), dict) and defense.get("automatic") is True:
        unused = {"clipping": "flat", "bands": 1, "average": 0}  # another value is refused
        defense |= {key: None for key, one in unused.items() if defense.get(key) == one}
        defense |= {"optimizer": None, "max_grad_norm": None}
        if _is_unset(raw["defense"].get("batch_size"), raw):
            defense["batch_size"] = None
    is_tuned = plain.get("tuning_runs") is not None and isinstance(plain.get("data"), dict)
    if is_tuned and plain["data"].pop("schema_share", None) not in (None, "auto"):
        raise UsageError("No bound for tuning_runs covers a learned schema. State data.schema, not its share.")
    return {str(key): value for key, value in plain.items()}


def _leaves_the_choices_open(raw: dict[str, Any]) -> bool:
    """Whether none of the settings that the engine could choose was set, in a command or in a config file."""
    values = [value for key, value in flatten(raw["defense"]).items() if key.partition(".")[0] in _CHOICES]
    own = [one for one in values if one is not None and not _is_unset(one, raw)]
    return own in (["torch.optim.Adam", True], [True, "torch.optim.Adam"])


def _job_settings(config: DictConfig) -> DictConfig:
    return OmegaConf.masked_copy(config, [str(key) for key in config if key not in _NOT_OF_A_JOB])


def _is_unset(value: Any, raw: dict[str, Any]) -> bool:
    value = raw.get(value[2:-1]) if re.fullmatch(r"\$\{\w+}", str(value)) else value
    return str(value).startswith("${oc.select:unset,")


def plan(words: Sequence[str], multirun: bool) -> Plan:
    """Every job's config, so that all can be checked before any runs."""
    with initialize_config_module("privarena.conf", version_base="1.3"), _plain_errors():
        given = _values(words)
        first_words = _with_preset([values[0] for values in given.values()])
        first, first_errors = _fitted(first_words)
        HydraConfig.instance().set_config(first.copy())  # for ${hydra:runtime.cwd} and the like
        launcher, sweeper = (first.hydra.runtime.choices[f"hydra/{kind}"] for kind in ("launcher", "sweeper"))
        is_sweep = multirun or first.hydra.mode == RunMode.MULTIRUN or bool(first.sweeps) or sweeper != "basic"
        swept = [f"{key}={value}" for key, value in (first.hydra.sweeper.get("params") or {}).items()]
        grids = (
            [_values([*swept, *str(grid).split()]) | given for grid in first.sweeps or [""]] if is_sweep else [given]
        )
        if not is_sweep and (several := [key for key, values in given.items() if len(values) > 1]):
            raise UsageError(f"{several[0]} has several values. Add -m to sweep over them, or write a list as [a,b].")
        if not is_sweep and launcher != "basic":
            raise UsageError(f"hydra/launcher={launcher} launches sweeps. Add -m.")
        if sweeper == "basic" and (ranges := [one for one in _parsed([*swept, *words]) if one.is_interval_sweep()]):
            raise UsageError(f"{ranges[0].input_line} gives no list of values to sweep over. Add hydra/sweeper=optuna.")
        every = itertools.chain.from_iterable(itertools.product(*axes.values()) for axes in grids)
        jobs: Any = [_with_preset(job) for job in itertools.islice(every, MOST_JOBS + 1 if sweeper == "basic" else 1)]
        if len(jobs) > MOST_JOBS:
            raise UsageError(f"A sweep can have {MOST_JOBS:,} jobs at most. Split this one.")
        jobs = [[*job, "sweeps=null"] if first.sweeps else job for job in jobs]
        plain = set(map(str, first)) - {*first.hydra.runtime.choices, *_NOT_OF_A_JOB}
        composed = {} if first_errors else {_shared_words(first_words, plain): (first, first_errors)}
        jobs, configs, unknown = zip(*_configs(jobs, plain, composed), strict=True)
        for key in (key for key in unknown[0] if all(key in errors for errors in unknown)):
            raise unknown[0][key]
        return Plan(is_sweep, list(configs), list(jobs), _with_preset(words), launcher, sweeper)


def _with_preset(words: Sequence[str]) -> list[str]:
    """A task that a data set's own defaults don't suit brings others, from conf/preset."""
    pairs = (word.lstrip("+").partition("=") for word in words)
    given = {key: value.strip("'\"") for key, _, value in pairs}
    return [*words, *["preset=nodes"] * (given.get("data.task") == "nodes" and "preset" not in given)]


def _shared_words(job: list[str], plain: set[str]) -> tuple[str, ...]:
    return tuple(word for word in job if word.partition("=")[0].removeprefix("++") not in plain)


def _configs(
    jobs: list[list[str]], plain: set[str], composed: dict[tuple[str, ...], tuple[DictConfig, dict[str, UsageError]]]
) -> Iterator[tuple[list[str], dict[str, Any], dict[str, UsageError]]]:
    """Composing is slow, so jobs that differ only in `plain` keys, such as seed and epsilon, share one composition."""
    for job in jobs:
        if (shared := _shared_words(job, plain)) not in composed:
            composed[shared] = _fitted(list(shared))
        base, errors = composed[shared]
        config = _job_settings(base)
        for override in _parsed([word for word in job if word not in shared]):
            config[override.key_or_group] = override.value()
        yield [word for word in job if word.partition("=")[0] not in errors], resolve(config), errors


def _fitted(words: list[str]) -> tuple[DictConfig, dict[str, UsageError]]:
    """In a sweep, defense.share=0.5 reaches only the defenses that have it. Also returns the keys left out."""
    errors: dict[str, UsageError] = {}
    while True:
        try:
            return _compose(words), errors
        except _UnknownKeyError as error:
            if "." not in (key := error.key):
                raise
            errors[key], words = error, [word for word in words if not word.startswith(f"{key}=")]


class _UnknownKeyError(UsageError):
    key: str


def _parsed(words: Sequence[str]) -> list[Override]:
    return OverridesParser.create(GlobalHydra.instance().config_loader()).parse_overrides(list(words))


def _values(words: Sequence[str]) -> dict[str, list[str]]:
    axes = {}
    for override in _parsed(words):
        key = override.get_key_element()
        if not override.is_sweep_override():
            axes[key] = [str(override.input_line)]
        elif override.is_discrete_sweep():
            axes[key] = [f"{key}={one}" for one in itertools.islice(override.sweep_string_iterator(), MOST_JOBS + 1)]
        elif isinstance(span := override.value(), IntervalSweep):
            axes[key] = [f"{key}={span.end}"]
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
        known = resolve(_fitted(others)[0])
        group = known.get(unknown[1].partition(".")[0])
        where = f" for {unknown[1].partition('.')[0]}={group.get('name')}" if isinstance(group, dict) else ""
        parent, _, leaf = unknown[1].rpartition(".")
        siblings = {
            key.rpartition(".")[2]: key for key in [*known, *flatten(known)] if key.rpartition(".")[0] == parent
        }
        hint = suggestion(leaf, siblings).replace("mean ", f"mean {parent}." if parent else "mean ")
        if parent and leaf in known:
            hint = f" Set {leaf} itself, which reaches each {parent} that has it."
        if unknown[1] in ("data.file", "data.label", "data.schema"):
            hint = " For your own file, add data=table, arrays, images or lines."
        hint = hint or f" `privarena run --cfg` lists the keys{f'; +{unknown[1]}=... adds one' if parent else ''}."
        refusal = _UnknownKeyError(f"Unknown key {unknown[1]}{where}.{hint}")
        refusal.key = unknown[1]
        raise refusal from error


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        if group.startswith("hydra/") and (extra := name.partition("_")[0]) in ("joblib", "ray", "submitit", "optuna"):
            raise UsageError(f"{group}={name} needs its plugin. {install(extra)}") from error
        raise UsageError(
            f"Unknown {group or 'config'} {name!r}. Choose from: {', '.join(error.options or [])}. "
            f"One of your own goes in DIR/{group}/{name}.yaml, with --config-dir DIR."
        ) from error
    except OverrideParseException as error:
        raise UsageError(f"Can't read {error.override!r}. Write KEY=VALUE, with odd characters in 'quotes'.") from error
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise UsageError(" ".join(str(error).split("\n\n")[0].split())) from error
