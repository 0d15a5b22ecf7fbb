"""One run: one defense and one attack on one data set."""

import errno
import hashlib
import json
import platform
import shlex
import sys
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from privacy.errors import require_count, require_positive, require_probability
from privacy.files import write_text
from privarena import results, store
from privarena.errors import NotApplicableError, UsageError, suggestion
from privarena.overrides import flatten, job_words, unquoted
from privarena.results import GROUPS, Result

if TYPE_CHECKING:
    from privarena.assembly import Assembly
    from privarena.parts import Outcome

_NO_ROOM = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)
_SHARED = ("epsilon", "delta", "epochs", "batch_size", "lr", "max_grad_norm", "kappa", "insecure_noise_seed")
_ACCOUNTING = ("ledger", "budget", "tuning_runs", "tuning_distribution")
_KEYS = (*GROUPS, *_SHARED, *_ACCOUNTING, "noise_multiplier", "seed", "trial", "device", "offline", "out")
# Where things are kept, which changes no result.
_LOCATIONS = ("out", "root", "url", "offline", "file", "nodes", "edges", "anonymized", "schema")
# Settings that change nothing, and that older configs lack. Leaving them out keeps stored runs under their hashes.
_IDLE = (("average", 0), ("bands", 1), ("standardise", False), ("gains", None), ("edges", False), ("basis", "auto"))


@dataclass
class Job:
    config: dict[str, Any]
    in_sweep: bool
    words: Sequence[str] = field(default=(), repr=False)  # the overrides that give the config
    config_dir: Path | None = None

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

    @cached_property
    def release(self) -> str:
        return self._hash("data", "model", "defense", "seed", "trial", "device")

    @property
    def _command(self) -> str:
        words = [one for one in job_words(self.words) if "insecure_noise_seed" not in one]
        own = ["--config-dir", str(self.config_dir)] if self.config_dir else []
        return shlex.join(["privarena", "run", *own, *map(unquoted, words), f"out=outputs/{self.id}"])

    @property
    def folder(self) -> Path:
        return Path(self.config["out"]) / "runs" / self.id if self.in_sweep else Path(self.config["out"])

    def check(self) -> None:
        """Raise what would make this job fail, or lose an earlier result."""
        try:
            self._assembly.check()
        except NotApplicableError:
            if not self.in_sweep:
                raise
        self._earlier()

    def kept(self) -> bool:
        """Whether it is finished. A release that was deleted is put back."""
        if not (earlier := self._earlier()) or earlier.status == "failed":
            return False
        if earlier.privacy and not (self.folder / "release").exists():
            store.publish(self._home(str(earlier.release)), self.folder / "release")
        print(f"Already done, and kept: {self.folder}", file=sys.stderr)
        return True

    def run(self) -> None:
        """Write result.json, whether the job works or not. A finished job is left as it is."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".lock"):
            if self.kept():
                return
            versions = {"python": platform.python_version()}
            versions |= {name: version(name) for name in ("privarena", "torch", "dp-accounting")}
            result = Result("ok", self.id, redacted(self.config), versions, command=self._command)
            (self.folder / "error.txt").unlink(missing_ok=True)
            try:
                self._fill(result)
                results.write(self.folder, result)
            except Exception as error:
                if getattr(error, "errno", None) in _NO_ROOM:  # the next job would spend its ε for nothing too
                    raise
                write_text(self.folder / "error.txt", traceback.format_exc())
                result.status, result.reason, result.attack = "failed", f"{type(error).__name__}: {error}", {}
                results.write(self.folder, result)

    def _fill(self, result: Result) -> None:
        from privarena.guarantees import reseed

        assembly = self._assembly
        result.notes, result.inputs = list(assembly.source.notes), self._inputs
        try:
            assembly.check()
            result.reason = assembly.misfit
        except NotApplicableError as error:
            result.reason = str(error)
        if result.reason:
            result.status = "not_applicable"
            return
        defense, attack, task, key = assembly.defense, assembly.attack, assembly.task, self.release
        stored = self._stored(assembly)
        result.release, result.privacy, result.utility = key, stored.privacy, stored.utility
        result.preview = stored.preview
        started = time.perf_counter()
        measured: Any = {}
        if attack is not None:
            posed = assembly.attackers_task(key, self._home(key) / "references")
            reseed(self.config["seed"], "attack")  # which is no secret
            measured = attack.run(defense.load(task, stored.folder, attack.reads), posed)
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

    def _stored(self, assembly: "Assembly") -> store.Stored:
        from privarena.guarantees import described, reseed

        task, key = replace(assembly.task, release=self.release), self.release
        if getattr(assembly.defense, "follows_training", False):
            first = replace(self, config=self.config | {"defense": self.config["defense"]["training"]})
            task = replace(task, trained=first._stored(first._assembly))

        def make(folder: Path) -> "Outcome":
            reseed(self.config["insecure_noise_seed"], key)
            return described(assembly.defense.release(task, folder), assembly.source, folder)

        return store.fetch(self._home(key), make)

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

    @property
    def _inputs(self) -> dict[str, str]:
        from privarena.assembly import own_code

        code = {f"{group}.code": "".join(own_code(self.config[group])) for group in GROUPS}
        found = {"data.contents": self._assembly.source.fingerprint, **code}
        return {key: hashlib.sha256(value.encode()).hexdigest()[:6] for key, value in found.items() if value}

    def _hash(self, *keys: str) -> str:
        from privarena.assembly import own_code

        def essence(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: essence(one) for key, one in value.items() if (key, one) not in _IDLE}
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
