"""PFGuard as a defense in a run: the release is the generator, and attacks read its samples."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from generative import Images, ImageSchema, PFGuard, TableSchema, storage
from privacy.errors import require_choice, require_count
from privarena.api import Defense, Outcome, Samples
from privarena.data.records import Records
from privarena.data.tabular import as_records, as_table
from privarena.defenses.guarantees import Guaranteed, proved
from privarena.errors import NotApplicableError, UsageError
from privarena.tasks.classification import ModelTask
from privarena.tasks.utility import fidelity


@dataclass(frozen=True, kw_only=True, repr=False)
class Synthesis(Guaranteed, Defense):
    """With `groups` "unknown", they are hidden from it, and `reference` test records serve as the public set.

    `samples` are drawn to be judged and attacked; by default, as many as it was trained on.
    """

    makes: ClassVar[tuple[str, ...]] = ("samples",)
    presented_as: ClassVar[str] = "synthetic"
    private: bool
    fairness: str
    form: str | None
    teachers: int | None
    components: int | None
    steps: int
    votes: bool
    groups: str
    reference: int | None
    samples: int | None

    def check(self, task: ModelTask) -> None:
        if task.source is None or not (task.source.table or len(task.data.train.shape) == 3):
            raise NotApplicableError(
                "PFGuard makes images or tables. Use data such as digits or breast_cancer; a table of yours needs "
                "data.schema and data.encoding=bins."
            )
        require_choice("defense.groups", self.groups, ["known", "unknown"])
        if self.groups == "unknown" and (task.source.table or task.data.test.groups is None):
            raise UsageError("defense.groups=unknown needs images with data.bias.rotated, whose test set is even.")
        if not require_count("defense.reference", self._reference(task), least=0) <= len(task.data.test) // 2:
            raise UsageError(f"defense.reference can be half of the {len(task.data.test)} test records at most.")
        require_count("defense.samples", 100 if self.samples is None else self.samples, least=100)
        self.check_ledger()
        self._generator(task, ledger=None)

    def fit(self, task: ModelTask, folder: Path) -> Outcome:
        if task.progress and (task.progress / storage.FILE).exists():
            generator = PFGuard.load(task.progress)
        else:
            generator = self._fitted(task, task.data.train, self.file() if self.private else None)
            if task.progress:  # at once, as it is what was charged
                generator.save(task.progress)
        generator.save(folder)
        synthetic, test = self._drawn(generator, task), task.data.test
        judged = replace(task.data, test=test.take(range(self._reference(task), len(test))))
        utility, preview = fidelity.judge(synthetic, replace(task, data=judged))
        return Outcome(proved(generator.report) | self._uncovered(task) if self.private else None, utility, preview)

    def load(self, task: ModelTask, folder: Path, kind: str) -> Samples:
        def again(records: Records) -> Records:  # the attacker's own run, on records that it holds
            return self._drawn(self._fitted(replace(task, release=f"shadow {len(records)}"), records, None), task)

        return Samples(self._drawn(PFGuard.load(folder), task), again)

    def _uncovered(self, task: ModelTask) -> dict[str, list[str]]:
        if not task.source or not task.source.is_own or task.source.table or task.data.train.groups is None:
            return {}
        known = self.groups == "known"
        return {"uncovered": ["the number of groups" if known else "the test records that were the reference set"]}

    def _reference(self, task: ModelTask) -> int:
        if self.groups == "known":
            return 0
        return min(1200, len(task.data.test) // 3) if self.reference is None else self.reference

    def _generator(self, task: ModelTask, ledger: Any) -> PFGuard:
        source, train = task.source, task.data.train
        assert source is not None
        groups = 1 if train.groups is None or self.groups == "unknown" else len(source.names.get("group", ())) or 2
        schema = source.table or ImageSchema(tuple(train.tensor.shape[1:]), source.classes, groups, source.pixels)
        own = {
            key: getattr(self, key) for key in ("delta", "fairness", "form", "teachers", "components", "steps", "votes")
        }
        noise: dict[str, Any] = {"secure_mode": self.secure_mode, "insecure_noise_seed": self.noise_seed(task.release)}
        return PFGuard(
            schema, epsilon=self.epsilon if self.private else None, seed=task.seed, ledger=ledger, **own, **noise
        )

    def _fitted(self, task: ModelTask, records: Records, ledger: Any) -> PFGuard:
        generator = self._generator(task, ledger)
        if isinstance(generator.schema, TableSchema):
            return generator.fit(as_table(records, generator.schema))
        groups, count = records.groups if self.groups == "known" else None, self._reference(task)
        reference = task.data.test.tensor[:count] if count and self.fairness != "none" else None
        return generator.fit(records.tensor, records.labels, groups=groups, reference=reference)

    def _drawn(self, generator: PFGuard, task: ModelTask) -> Records:
        drawn = generator.sample(self.samples or len(task.data.train), seed=task.seed)
        if isinstance(drawn, Images):
            return Records(drawn.images, drawn.labels)
        assert isinstance(generator.schema, TableSchema)
        return as_records(drawn, generator.schema)
