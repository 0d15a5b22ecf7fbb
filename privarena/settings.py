"""A job's settings in a form that stays the same from one release to the next, for hashing and for comparing."""

import copy
import re
from collections.abc import Iterator
from typing import Any

from privarena._moved import MODULES

GROUPS = ("data", "model", "defense", "attack")
# Where things are kept, and what they are charged to. Neither changes a result.
LOCATIONS = ("out", "root", "url", "offline", "file", "nodes", "edges", "anonymized", "schema", "baseline", "about")
ACCOUNTS = ("ledger", "budget")
# Settings that change nothing, and that older configs lack. Leaving them out keeps stored runs under their hashes.
_IDLE = [("average", 0), ("bands", 1), ("standardise", False), ("gains", None), ("edges", False), ("basis", "auto")]
_IDLE += [("automatic", False), ("automatic", None), ("keep_step_length", None)]
_IDLE += [("file_encoding", None), ("schema_share", "auto"), ("calibrate", True), ("class_weight", None)]
_IDLE += [("task", name) for name in (None, "classification", "language_model", "text")]
_IDLE += [("thinking_tokens", 4096), ("mask", False)]
_IDLE_CLIENT = [("local_steps", 1), ("local_lr", 0.01), ("local_batch", None), ("labelled", None), ("dropout", None)]
_IDLE_IN: dict[str, list[Any]] = {  # under names that a user's own part may well have too
    "privarena.models.GCN": [("dropout", 0), ("edge_dim", None)],
    "privarena.data.molecules.load": [("bonds", False)],
    "privarena.attacks.inversion.Grain": _IDLE_CLIENT,
    "privarena.attacks.inversion.Dlg": _IDLE_CLIENT,
}
_FIRST_HOMES = {f"privarena.{new}": f"privarena.{old}" for old, homes in MODULES.items() for new in homes[::-1]}
_FIRST_HOMES["privarena.tasks.text"] = "privarena.text.defenses"
NO_DEFENSE = "privarena.training.Training"  # as it is stored


def essence(value: Any) -> Any:
    """Without idle settings, with 3.0 as 3, and with each `_target_` under the name that it first had."""
    if not isinstance(value, dict):
        return int(value) if isinstance(value, float) and value.is_integer() else value
    idle = _IDLE + _IDLE_IN.get(str(value.get("_target_")), [])
    kept = {key: essence(one) for key, one in value.items() if (key, one) not in idle}
    if value.get("_target_") == "privarena.data.encoding.table" and kept.get("classes", ()) is None:
        del kept["classes"]
    if isinstance(target := kept.get("_target_"), str):
        module, _, name = target.rpartition(".")
        kept["_target_"] = f"{_FIRST_HOMES.get(module, module)}.{name}".replace(
            "training.NoDefense", "training.Training"
        )
    return kept


def chosen(config: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    """These keys of `config`, less any location."""
    found: dict[str, Any] = {key: config.get(key) for key in keys if key not in LOCATIONS}
    return found | {"data": {key: value for key, value in found["data"].items() if key not in LOCATIONS}}


def accounts(config: dict[str, Any]) -> Iterator[tuple[dict[str, Any], list[str]]]:
    """Each part of a job's config that is charged to a ledger, with its keys that say how. In a user's own part,
    `budget` is one of them only if it is the job's, since it may as well be that part's own ε."""
    for part in _parts(config):
        if "ledger" in part:
            is_ledgers = _is_ours(part) or part.get("budget") == config.get("budget")
            yield part, [key for key in ACCOUNTS if key in part and (key == "ledger" or is_ledgers)]


def ledgers(config: dict[str, Any]) -> dict[str, float | None]:
    """The files that a job's defense is charged to, with their budgets."""
    charged = ((part, keys) for part, keys in accounts(config) if part is not config and part["ledger"])
    return {str(part["ledger"]): part["budget"] if "budget" in keys else None for part, keys in charged}


def unledgered(config: dict[str, Any]) -> dict[str, Any]:
    for part, keys in [*accounts(config := copy.deepcopy(config))]:
        part.update(dict.fromkeys(keys))
    return config


def decisive(config: dict[str, Any]) -> dict[str, Any]:
    """With every setting that changes no result at its default: the ledger, the budget, and an ε that σ replaces."""
    for part in _parts(config := unledgered(config)):
        if "epsilon" in part and part.get("noise_multiplier") is not None and (part is config or _is_ours(part)):
            part["epsilon"] = 3
    return config


def _parts(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _parts(inner)


def _is_ours(part: dict[str, Any]) -> bool:
    return str(part.get("_target_")).startswith("privarena.")


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in config.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value})
    return flat


def quote(text: str) -> str:
    """`text` as an override's value that Hydra takes letter for letter."""
    from hydra.core.override_parser.types import Quote, QuotedString

    return QuotedString(escaped(text), Quote.single).with_quotes()


def escaped(text: str) -> str:
    """So that OmegaConf sees no interpolation in it."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
