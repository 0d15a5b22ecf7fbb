"""One run: one defense and one attack on one data set."""

import errno
import platform
import shlex
import shutil
import sys
import time
import traceback
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from privacy.errors import require_count, require_positive, require_probability
from privacy.files import write_text
from privarena import legacy, results, settings
from privarena.api import AttackResult, Outcome, Release, Stored, reseed
from privarena.errors import NotApplicableError, UsageError, suggestion
from privarena.results import Result
from privarena.runner import earlier, identity
from privarena.runner.overrides import job_words, unquoted
from privarena.settings import GROUPS, flatten

if TYPE_CHECKING:
    from privarena.runner.builder import Builder

_NO_ROOM = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)
_SHARED = ("epsilon", "delta", "epochs", "batch_size", "lr", "max_grad_norm", "kappa", "insecure_noise_seed")
_ACCOUNTING = ("ledger", "budget", "tuning_runs", "tuning_distribution")
_KEYS = (*GROUPS, *_SHARED, *_ACCOUNTING, "noise_multiplier", "seed", "trial", "device", "offline", "out")
_OPTIONAL = ("baseline", "about")


@dataclass
class Job:
    config: dict[str, Any]
    in_sweep: bool
    words: Sequence[str] = field(default=(), repr=False)  # the overrides that give the config
    config_dir: Path | None = None

    def __post_init__(self) -> None:
        for key in self.config.keys() - {*_KEYS, *_OPTIONAL}:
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

    def as_before(self) -> "Job":
        """With the defaults that an earlier version gave this command in this folder, so that it isn't run again."""
        return replace(self, config=self._earlier_runs.with_its_defaults(self.config, self._words))

    @property
    def _builder(self) -> "Builder":
        from privarena.runner.builder import Builder  # loads torch, so plain mistakes are reported before it

        return Builder(self.config)

    @property
    def _earlier_runs(self) -> earlier.Earlier:
        return earlier.of(Path(self.config["out"]))

    @cached_property
    def id(self) -> str:
        alike = self._earlier_runs.alike(self.config, self._inputs, whole=True)
        return alike.id if alike else self._hash(tuple(self.config), "runs", results.FILE)

    @cached_property
    def release(self) -> str:
        alike = self._earlier_runs.alike(self.config, self._inputs, whole=False)
        return str(alike.release) if alike else self._hash(identity.RELEASE_KEYS, "store", "outcome.json")

    @property
    def ids(self) -> list[str]:
        """Today's, and that of version 0.2."""
        return [self.id, identity.digest(self.config, tuple(self.config), self._builder.source.fingerprint, [])]

    @property
    def _words(self) -> str:
        words = [one for one in job_words(self.words) if "insecure_noise_seed" not in one]
        own = ["--config-dir", str(self.config_dir)] if self.config_dir else []
        return shlex.join(["privarena", "run", *own, *map(unquoted, words)])

    @property
    def folder(self) -> Path:
        return Path(self.config["out"]) / "runs" / self.id if self.in_sweep else Path(self.config["out"])

    def check(self) -> None:
        """Raise what would make this job fail, or lose an earlier result."""
        try:
            self._builder.check()
        except NotApplicableError:
            if not self.in_sweep:
                raise
        self._earlier()

    def kept(self) -> bool:
        """Whether it is finished. Its published release is checked, or put back if it was deleted."""
        from privarena.runner import store

        if not (done := self._earlier()) or done.status == "failed":
            return False
        if done.privacy:
            home, copy = self._home(str(done.release)), self.folder / "release"
            self._record(done.privacy)
            store.checked(home, copy) if copy.exists() else store.publish(home, copy)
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
            result = Result(
                "ok", self.id, redacted(self.config), versions, command=f"{self._words} out=outputs/{self.id}"
            )
            (self.folder / "error.txt").unlink(missing_ok=True)
            try:
                self._fill(result)
                results.write(self.folder, result)
                self._drop_earlier_failures()
            except NotApplicableError as error:
                result.status, result.reason, result.attack = "not_applicable", str(error), {}
                results.write(self.folder, result)
            except Exception as error:
                if getattr(error, "errno", None) in _NO_ROOM:  # the next job would spend its ε for nothing too
                    raise
                write_text(self.folder / "error.txt", traceback.format_exc())
                result.status, result.reason, result.attack = "failed", f"{type(error).__name__}: {error}", {}
                result.sections, result.success = [], None
                results.write(self.folder, result)

    def _fill(self, result: Result) -> None:
        from privarena.reports.rows import Row
        from privarena.runner import store

        builder, key = self._builder, self.release
        result.notes, result.inputs = list(getattr(builder.source, "notes", ())), self._inputs
        builder.check()
        if misfit := builder.misfit:
            raise NotApplicableError(misfit)
        stored = self._stored()
        task = builder.task.as_released(stored.folder)
        result.measure, result.notes = (
            task.measure,
            list(getattr(getattr(task, "source", None) or builder.source, "notes", ())),
        )
        result.release, result.privacy, result.utility, result.preview = (
            key,
            stored.privacy,
            stored.utility,
            stored.preview,
        )
        result.release_kind = builder.defense.presented_as or legacy.described(vars(result))["release_kind"]
        if lost := (stored.privacy or {}).get("lost_steps"):
            result.notes.append(f"{builder.title}: {lost:,} steps were lost when it was killed. They stay charged.")
        try:
            result.baseline = builder.baseline()
        except Exception as error:  # the release has been paid for
            result.notes.append(f"The baseline with no privacy couldn't be trained: {error}")
        started, claim, attack = time.perf_counter(), stored.claim() if stored.privacy else None, builder.attack
        measured = AttackResult("")
        if attack is not None:
            reseed(self.config["seed"], "attack")  # which is no secret
            content = builder.defense.load(task, stored.folder, attack.reads)
            remake = builder.remake(key, self._home(key) / "references", task)
            measured = attack.attempt(Release(attack.reads, content, claim, remake), task)
        result.seconds = round(stored.seconds + time.perf_counter() - started, 3)
        result.kind, result.attack, result.utility = (
            measured.kind,
            results.plain(dict(measured.metrics), "The attack's metrics"),
            stored.utility | results.plain(measured.utility, "The attack's utility"),
        )
        result.success, result.verdict, result.sections = (
            results.plain(measured.success, "The attack's success"),
            measured.verdict,
            results.plain([*map(asdict, measured.sections)], "The attack's sections"),
        )
        if not (result.success is None or 0 <= result.success <= 1):
            raise UsageError(f"An attack's success must be from 0 to 1; got {result.success!r}.")
        audits = [measured.audit] if measured.audit else []
        findings = [audit.findings(self.config["delta"]) for audit in audits]
        if claim is not None:
            statement = claim.extended(audits, flatten(stored.utility), about=self.config.get("about"))
            for name in ("statement.html", "statement.json"):
                statement.save(self.folder / name)
            findings = statement.to_dict()["audits"]
        if findings:
            result.attack["audit"], result.refuted = findings[0], findings[0]["refuted"]
        result.success, result.verdict = (row := Row(result, ())).success, row.verdict
        if result.refuted:
            others = Path(self.config["out"]).glob(f"runs/*/{results.FILE}")
            store.refute(
                self._home(key), [one.parent / "release" for one in others if results.read(one).release == key]
            )
        elif stored.privacy is not None:
            store.publish(self._home(key), self.folder / "release")

    def _stored(self) -> Stored:
        from privarena.runner import store

        builder, key = self._builder, self.release

        def release_of(name: str) -> Stored:
            return replace(self, config=self.config | {"defense": self.config["defense"][name]})._stored()

        def make(folder: Path, progress: Path) -> Outcome:
            reseed(self.config["insecure_noise_seed"], key)
            task = replace(builder.task, release=key, progress=progress, release_of=release_of)
            outcome = builder.defense.fit(task, folder)
            source = getattr(builder.task.as_released(folder), "source", None) or builder.source
            return store.described(outcome, source, folder)

        stored = store.fetch(self._home(key), make, was_made=key in self._earlier_runs.private_releases)
        self._record(stored.privacy)
        return stored

    def _record(self, privacy: dict[str, Any] | None) -> None:
        """A ledger that is named after the release was made gets its steps too, once."""
        from privarena.defenses.guarantees import record

        for path, budget in settings.ledgers(self.config).items() if privacy and "ledger" in privacy else ():
            record((privacy or {})["ledger"], path, budget, self.config["delta"])

    def _drop_earlier_failures(self) -> None:
        """Of the same settings, from before their code or files were mended. One that spent ε stays."""
        for folder in self._earlier_runs.failures(redacted(self.config)):
            if folder != self.folder and self.in_sweep:
                shutil.rmtree(folder, ignore_errors=True)

    def _home(self, release: str) -> Path:
        return Path(self.config["out"]) / "store" / release

    def _earlier(self) -> Result | None:
        if not (path := self.folder / results.FILE).exists():
            return None
        done = results.read(path)
        if done.id != self.id and (done.status == "ok" or done.release):
            raise UsageError(
                f"{path} holds a result for other settings, data or code. Choose another folder with out=DIR."
            )
        return done if done.id == self.id else None

    @cached_property
    def _files(self) -> list[Path]:
        return self._builder.files()

    @cached_property
    def _inputs(self) -> dict[str, str]:
        return identity.inputs(self.config, self._builder.source.fingerprint, self._files)

    def _hash(self, keys: tuple[str, ...], place: str, marker: str) -> str:
        """Version 0.2 hashed the ledger and the budget, and no files. What it kept under such a hash stands, unless
        a file has changed since."""
        digest, out = (
            partial(identity.digest, keys=keys, fingerprint=self._builder.source.fingerprint),
            Path(self.config["out"]),
        )
        old = digest(self.config, files=[])
        path = out / place / old / marker if self.in_sweep or place != "runs" else out / marker
        is_current = path.exists() and all(one.stat().st_mtime <= path.stat().st_mtime for one in self._files)
        if is_current and (place != "runs" or results.read(path).id == old):
            return old
        return digest(settings.decisive(self.config), files=self._files)


def redacted(config: dict[str, Any]) -> dict[str, Any]:
    """The config as it may be shown: without the noise seed."""
    shown = {key: redacted(value) if isinstance(value, dict) else value for key, value in config.items()}
    if shown.get("insecure_noise_seed") is not None:
        shown["insecure_noise_seed"] = "(withheld)"
    return shown
