"""One run: one defense and one attack on one data set."""

import hashlib
import json
import platform
import sys
import time
import traceback
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from privacy.errors import require_count, require_positive, require_probability
from privacy.files import write_text
from privarena import results, store
from privarena.errors import UsageError, suggestion
from privarena.overrides import flatten
from privarena.results import GROUPS, Result

if TYPE_CHECKING:
    from privarena.assembly import Assembly

_SHARED = ("epsilon", "delta", "epochs", "batch_size", "lr", "max_grad_norm", "kappa", "insecure_noise_seed")
_ACCOUNTING = ("ledger", "budget", "tuning_runs", "tuning_distribution")
_KEYS = (*GROUPS, *_SHARED, *_ACCOUNTING, "noise_multiplier", "seed", "trial", "device", "offline", "out")
# Where things are kept, which changes no result.
_LOCATIONS = ("out", "root", "url", "offline", "file", "nodes", "edges", "anonymized")


@dataclass
class Job:
    config: dict[str, Any]
    in_sweep: bool

    def __post_init__(self) -> None:
        for key in self.config.keys() - _KEYS:
            raise UsageError(f"Unknown key {key}.{suggestion(key, _KEYS)}")
        for key in set(_KEYS) - self.config.keys():
            raise UsageError(f"{key} is needed, and can't be removed.")
        for group in GROUPS:
            if not isinstance(self.config[group], dict):
                raise UsageError(f"{group} must name a config of its group.")
        require_positive("epsilon", self.config["epsilon"])
        require_probability("delta", self.config["delta"])
        if require_count("seed", self.config["seed"], least=0) >= 2**32:
            raise UsageError("seed must be below 2^32.")
        require_count("trial", self.config["trial"], least=0)
        if not isinstance(self.config["offline"], bool):
            raise UsageError(f"offline must be true or false; got {self.config['offline']!r}.")

    @property
    def _assembly(self) -> "Assembly":
        from privarena.assembly import Assembly  # loads torch, so plain mistakes are reported before it

        return Assembly(self.config)

    @cached_property
    def id(self) -> str:
        return self._hash(*self.config)

    @property
    def folder(self) -> Path:
        return Path(self.config["out"]) / "runs" / self.id if self.in_sweep else Path(self.config["out"])

    def check(self) -> None:
        """Raise what would make this job fail, or lose an earlier result."""
        self._assembly.check()
        self._earlier()

    def run(self) -> None:
        """Write result.json, whether the job works or not. A finished job is left as it is."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".lock"):
            if (earlier := self._earlier()) and earlier.status != "failed":
                if earlier.privacy and not (self.folder / "release").exists():
                    store.publish(self._home(str(earlier.release)), self.folder / "release")
                print(f"Already done, and kept: {self.folder}", file=sys.stderr)
                return
            versions = {"python": platform.python_version()}
            versions |= {name: version(name) for name in ("privarena", "torch", "dp-accounting")}
            result = Result("ok", self.id, redacted(self.config), versions)
            (self.folder / "error.txt").unlink(missing_ok=True)
            try:
                self._fill(result)
                results.write(self.folder, result)
            except Exception as error:
                write_text(self.folder / "error.txt", traceback.format_exc())
                result.status, result.reason, result.attack = "failed", f"{type(error).__name__}: {error}", {}
                results.write(self.folder, result)

    def _fill(self, result: Result) -> None:
        assembly = self._assembly
        result.notes = list(assembly.source.notes)
        if reason := assembly.misfit:
            result.status, result.reason = "not_applicable", reason
            return
        defense, attack, task = assembly.defense, assembly.attack, assembly.task
        key = self._hash("data", "model", "defense", "seed", "trial", "device")
        stored = store.fetch(self._home(key), lambda folder: defense.release(replace(task, release=key), folder))
        result.release, result.privacy, result.utility = key, stored.privacy, stored.utility
        result.preview = stored.preview
        started = time.perf_counter()
        measured = attack.run(defense.load(task, stored.folder, attack.reads), task) if attack else {}
        result.seconds = round(stored.seconds + time.perf_counter() - started, 3)
        result.attack, audits = (measured, []) if isinstance(measured, dict) else ({}, [measured])
        result.utility = stored.utility | result.attack.pop("utility", {})
        if stored.privacy is None:
            findings = [audit.findings(self.config["delta"]) for audit in audits]
        else:
            statement = stored.claim().extended(audits, flatten(stored.utility))
            for name in ("statement.html", "statement.json"):
                statement.save(self.folder / name)
            findings = statement.to_dict()["audits"]
        result.attack |= {"audit": findings[0]} if findings else {}
        if result.refuted:
            others = Path(self.config["out"]).glob(f"runs/*/{results.FILE}")
            store.refute(
                self._home(key), [one.parent / "release" for one in others if results.read(one).release == key]
            )
        elif stored.privacy is not None:
            store.publish(self._home(key), self.folder / "release")

    def _home(self, release: str) -> Path:
        return Path(self.config["out"]) / "store" / release

    def _earlier(self) -> Result | None:
        if not (path := self.folder / results.FILE).exists():
            return None
        earlier = results.read(path)
        if earlier.id != self.id and (earlier.status == "ok" or earlier.release):
            raise UsageError(
                f"{path} holds a result for other settings, data or code. Choose another folder with out=DIR."
            )
        return earlier if earlier.id == self.id else None

    def _hash(self, *keys: str) -> str:
        from privarena.assembly import own_code

        def essence(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: essence(one) for key, one in value.items()}
            return int(value) if isinstance(value, float) and value.is_integer() else value

        chosen = {key: self.config[key] for key in keys if key not in _LOCATIONS}
        chosen["data"] = {key: value for key, value in chosen["data"].items() if key not in _LOCATIONS}
        text = json.dumps([essence(chosen), self._assembly.source.fingerprint, own_code(chosen)], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]


def redacted(config: dict[str, Any]) -> dict[str, Any]:
    """The config as it may be shown: without the noise seed."""
    shown = {key: redacted(value) if isinstance(value, dict) else value for key, value in config.items()}
    if shown.get("insecure_noise_seed") is not None:
        shown["insecure_noise_seed"] = "(withheld)"
    return shown
