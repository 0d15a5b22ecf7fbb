"""PFGuard (Kim et al., ICLR 2025, arXiv 2410.02246): balance inside the teachers, and noise outside them."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from generative import balance, gaussians, neural, storage
from generative.dataset import Private
from generative.frequencies import Frequencies
from generative.schema import ImageSchema, TableSchema
from generative.tables import fitting
from generative.tables.fields import Field
from generative.tables.review import PRIVATE_REFERENCE, review
from generative.tables.rules import Follows, Rules
from generative.tables.sampling import RowGenerator
from privacy import LedgerFile, PrivacyError, Report
from privacy.counts import THRESHOLD_SHARE
from privacy.errors import require_choice, require_count, require_positive, require_probability
from privacy.teachers import Aggregator
from privacy.teachers.shards import MOST_TEACHERS

MOST_SAMPLED = 250_000_000  # pixels, or a fifth as many cells
_RATIO = 0.1  # the share of the budget that finds weights for unknown groups, in the neural form
_SHARD = {"statistic": 5, "neural": 25}  # records for each teacher, unless their number is given


class Images(NamedTuple):
    images: Tensor
    labels: Tensor
    groups: Tensor | None  # where the generator draws each group apart


class PFGuard:
    """A private and fair generator of images or tables. Each `fit` spends (`epsilon`, `delta`).

    Neighbours add or remove one record, or all of one person's where `ids` are given. Every argument here is public.

    Args:
        epsilon: None adds no noise, and proves nothing.
        form: "record", noisy statistics with no teachers, which is the most accurate and the default; "statistic"
            teachers, which report the same statistics; or "neural" teachers, for images.
        teachers: how many. By default it follows from a noisy count of the records. Given with no `form`, it selects
            "statistic".
        fairness: "balance" evens out the groups, and the classes of images. "decouple" also makes a table's label
            independent of its group. "none" keeps the data's shares.
        components: of the mixture, for each class and group.
        steps: of the neural form. `votes` makes its teachers vote on signs instead of summing clipped gradients.
        generator: the neural form's, as a module of (z [n, 64], labels [n]) that gives images from 0 to 1. A copy of
            it is trained. It must not have seen the private data.
        seed: of the starting weights, never of the noise.
    """

    def __init__(
        self,
        schema: ImageSchema | TableSchema,
        *,
        epsilon: float | None,
        delta: float = 1e-5,
        form: str | None = None,
        teachers: int | None = None,
        fairness: str = "balance",
        components: int | None = None,
        steps: int = 500,
        votes: bool = False,
        generator: nn.Module | None = None,
        ledger: LedgerFile | str | os.PathLike[str] | None = None,
        secure_mode: bool = False,
        seed: int = 0,
        insecure_noise_seed: int | None = None,
    ) -> None:
        if not isinstance(schema, ImageSchema | TableSchema):
            raise PrivacyError(f"schema must be an ImageSchema or a TableSchema; got {type(schema).__name__}.")
        form = ("record" if teachers is None else "statistic") if form is None else form
        require_choice("form", form, ["statistic", "neural", "record"])
        require_choice("fairness", fairness, ["balance", "decouple", "none"])
        is_table = isinstance(schema, TableSchema)
        if form == "neural" and is_table:
            raise PrivacyError("Neural teachers are for images. A table takes form 'statistic' or 'record'.")
        if fairness == "decouple" and not (isinstance(schema, TableSchema) and schema.label and schema.group):
            raise PrivacyError("fairness='decouple' needs a table with a label and a group.")
        if teachers is not None and form == "record":
            raise PrivacyError("form='record' has no teachers. Leave their number out.")
        most = neural.MOST_CELLS // max(schema.classes, 5) if form == "neural" else MOST_TEACHERS
        if teachers is not None and require_count("teachers", teachers) > most:
            raise PrivacyError(f"There can be {most:,} such teachers at most; got {teachers:,}.")
        if components is not None and require_count("components", components) * schema.classes * schema.groups > 4000:
            raise PrivacyError("components × classes × groups can be 4,000 at most.")
        if (generator is not None or votes) and form != "neural":
            raise PrivacyError("generator and votes are for form='neural'.")
        if generator is not None and isinstance(schema, ImageSchema):
            neural.require_fitting(generator, schema.shape)
        self.schema, self._form, self._teachers, self._fairness = schema, form, teachers, fairness
        self._components, self._steps, self._votes = components, require_count("steps", steps), bool(votes)
        self._module, self._seed = generator, require_count("seed", seed, least=0)
        self._privacy: dict[str, Any] = {
            "epsilon": None if epsilon is None else require_positive("epsilon", epsilon),
            "delta": require_probability("delta", delta),
            "ledger": ledger,
            "secure_mode": secure_mode,
            "insecure_noise_seed": insecure_noise_seed,
        }
        self._fitted: storage.Fitted | None = None

    def fit(
        self,
        data: ArrayLike | Tensor | pd.DataFrame,
        labels: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        ids: Sequence[Any] | np.ndarray | None = None,
        reference: ArrayLike | Tensor | pd.DataFrame | None = None,
    ) -> "PFGuard":
        """`data` is images, with their `labels` and any `groups`; or a table, which holds its own.

        Where the groups are unknown, `reference` is a small *public* set in which they are even. It needs no labels.
        """
        if not self._privacy:
            raise PrivacyError("A loaded generator only draws samples. Make a new PFGuard to fit one.")
        has_groups = self.schema.group if isinstance(self.schema, TableSchema) else self.schema.groups > 1
        if reference is not None and (has_groups or self._fairness == "none"):
            raise PrivacyError("A reference set is for balancing unknown groups. Leave it out, or the groups.")
        if ids is not None and len(ids) != len(data):  # type: ignore[arg-type]
            raise PrivacyError(f"There are {len(ids)} ids for {len(data)} records.")  # type: ignore[arg-type]
        if isinstance(self.schema, ImageSchema):
            self._fitted = self._fit_images(self.schema, data, labels, groups, ids, reference)
        elif labels is not None or groups is not None:
            raise PrivacyError("A table holds its own label and group. Name them in its TableSchema.")
        else:
            self._fitted = self._fit_table(self.schema, data, ids, reference)
        return self

    @property
    def report(self) -> Report:
        """The privacy statement of the generator, and of anything drawn from it."""
        return self._ready().report

    def sample(
        self, count: int, *, seed: int | None = None, given: Mapping[str, Any] | None = None
    ) -> Images | pd.DataFrame:
        """Drawing costs no privacy. `count` must be public: don't pass the exact number of private records.

        For a table, `given` maps columns to the values that every row is to have, with None for an empty cell.
        """
        fitted = self._ready()
        require_drawable(schema := fitted.schema, count)
        random, model = np.random.default_rng(seed), fitted.model
        if isinstance(model, RowGenerator):
            return model.sample(count, given or {}, random)
        if given:
            raise PrivacyError("given is for tables. For images, draw more and keep those of the class that you want.")
        assert isinstance(schema, ImageSchema)
        generator, weights = torch.Generator().manual_seed(int(random.integers(2**32))), model.weights.double().numpy()
        counts, order = random.multinomial(count, weights / weights.sum()), random.permutation(count)
        labels, groups = np.divmod(np.repeat(model.cells.numpy(), counts)[order], fitted.groups)
        extra = (self._basis,) if isinstance(model, neural.Network) else ()
        values = torch.cat([model.draw(k, n, *extra, generator) for k, n in enumerate(counts.tolist()) if n])[order]  # type: ignore[call-arg]
        images = schema.decode(self._basis.decode(values))
        return Images(images, torch.from_numpy(labels), torch.from_numpy(groups) if fitted.groups > 1 else None)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """The generator and its report, and nothing else: no teacher, shard, exact count or seed."""
        storage.write(Path(folder), self._ready())

    @classmethod
    def load(cls, folder: str | os.PathLike[str], *, generator: nn.Module | None = None) -> "PFGuard":
        """For drawing samples. A `generator` of your own is needed again, as only its weights were saved."""
        fitted = storage.read(Path(folder), generator)
        loaded = cls(fitted.schema, epsilon=None)
        loaded._fitted, loaded._privacy = fitted, {}
        return loaded

    def _ready(self) -> storage.Fitted:
        if self._fitted is None:
            raise PrivacyError("There is no generator yet. Call fit first.")
        return self._fitted

    @property
    def _basis(self) -> Frequencies:
        assert isinstance(self.schema, ImageSchema)
        return Frequencies(self.schema.shape, gaussians.MOST_COORDINATES)

    def _aggregator(self, *, by_person: bool, has_thresholds: bool = False) -> Aggregator:
        of_delta = THRESHOLD_SHARE * self._privacy["delta"] * has_thresholds
        name = f"PFGuard, {self._form} form"
        return Aggregator(name=name, by_person=by_person, threshold_delta=of_delta, **self._privacy)

    def _fit_table(self, schema: TableSchema, table: Any, ids: Any, reference: Any) -> storage.Fitted:
        schema = schema.of(table)
        rules = Rules(schema.rules, list(schema.stated))
        if self._fairness == "decouple" and not isinstance(rules.derived.get(str(schema.label)), Follows | None):
            raise PrivacyError(f"fairness='decouple' can't change {schema.label}, as a rule computes it.")
        review(table, reference, schema, rules)
        aggregator = self._aggregator(by_person=ids is not None, has_thresholds=fitting.needs_thresholds(schema))
        own = fitting.Settings(self._form != "record", self._teachers, self._fairness, self._components, self._seed)
        model = fitting.fitted(table, ids, reference, schema, rules, aggregator, own)
        for note in model.notes:
            warnings.warn(note, stacklevel=3)
        return storage.Fitted(schema, model, 1, aggregator.report())

    def _fit_images(
        self, schema: ImageSchema, images: Any, labels: Any, groups: Any, ids: Any, reference: Any
    ) -> storage.Fitted:
        values = self._basis.encode(schema.encode(images))
        cells = _numbers("labels", "classes", labels, schema.classes, len(values)) * schema.groups
        cells += _numbers("groups", "groups", groups, schema.groups, len(values))
        public = None if reference is None else self._basis.encode(schema.encode(reference))
        if not len(values) or (public is not None and not len(public)):
            raise PrivacyError("There are no records.")
        if public is not None and public.shape == values.shape and torch.equal(public, values):
            raise PrivacyError(PRIVATE_REFERENCE)
        aggregator = self._aggregator(by_person=ids is not None)
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(self._seed)
            model, groups_drawn = self._learn(schema, values, cells, ids, public, aggregator)
        return storage.Fitted(schema, model, groups_drawn, aggregator.report())

    def _learn(
        self,
        schema: ImageSchema,
        values: Tensor,
        cells: np.ndarray,
        ids: Any,
        public: Tensor | None,
        aggregator: Aggregator,
    ) -> tuple[storage.Model, int]:
        is_fair, ones = self._fairness != "none", np.ones(len(cells))
        groups = schema.groups if is_fair else 1
        cells, alone = cells // (schema.groups // groups), aggregator.shards(len(cells), None, ids)
        sizes, is_seen, spent = balance.counted(aggregator, alone, cells, schema.classes * groups)
        if not is_seen.all():
            pairs = zip(*np.divmod(np.flatnonzero(~is_seen), groups), strict=True)
            names = [f"class {label}" + f" with group {group}" * (groups > 1) for label, group in pairs]
            warnings.warn(balance.lost(names, bool(is_seen.any())), stacklevel=4)
        seen = (sizes * is_seen if is_seen.any() else np.ones_like(sizes)).reshape(-1, groups)
        shares = balance.cell_shares(seen, self._fairness, even_classes=True)
        shards = alone
        if self._form != "record":
            each = _SHARD[self._form]
            usual = int(
                np.clip(seen.sum() / each, 1, 30_000 // max(schema.classes, 10) if self._form == "neural" else 10**6)
            )
            shards = aggregator.shards(len(cells), self._teachers or usual, ids)
        weights = shards.balanced(cells) if is_fair else ones
        data = Private(values, cells, weights, shards, sizes.clip(1), aggregator, 1 - spent)
        if self._form != "neural":
            return self._mixture(data, shares.ravel(), public), groups

        weights = (shares.ravel() / data.sizes).clip(1e-12)[cells] if is_fair else ones
        if public is not None:  # the ratio of two mixtures' densities: with weights to match the reference, and without
            plain = self._mixture(replace(data, shards=alone, weights=ones, budget=_RATIO), shares.ravel(), None)
            fair = balance.matched(
                plain.weights, plain.cells, torch.from_numpy(shares.ravel()).float(), plain.log_likelihoods(public)
            )
            logs = plain.log_likelihoods(values).where(plain.cells == torch.from_numpy(cells)[:, None], -torch.inf)
            ratios = (logs + fair.log()).logsumexp(1) - (logs + plain.weights.log()).logsumexp(1)
            weights, data = (
                weights * ratios.exp().nan_to_num(1).clamp(0.1, 10).numpy(),
                replace(data, budget=data.budget - _RATIO),
            )
        data = replace(data, cells=cells // groups, weights=weights, sizes=data.sizes.reshape(-1, groups).sum(1))
        network = neural.fit(
            data, self._basis, schema.shape, self._module, self._steps, self._votes, torch.default_generator
        )
        return replace(network, weights=torch.from_numpy(shares.sum(1)).float()), 1

    def _mixture(self, data: Private, shares: np.ndarray, public: Tensor | None) -> gaussians.Gaussians:
        model = gaussians.fit(data, self._basis, self._components, torch.default_generator)
        wanted = torch.from_numpy(shares).float()
        weights = balance.within(model.weights, model.cells, wanted)
        if public is not None:
            weights = balance.matched(weights, model.cells, wanted, model.log_likelihoods(public))
        return replace(model, weights=weights)


def fields_of(generator: PFGuard) -> dict[str, Field]:
    """How a table's generator reads and writes each column."""
    model = generator._ready().model
    assert isinstance(model, RowGenerator)
    return model.layout.fields


def require_drawable(schema: ImageSchema | TableSchema, count: int) -> None:
    size = 5 * len(schema.stated) if isinstance(schema, TableSchema) else int(np.prod(schema.shape))
    if require_count("count", count) * size > MOST_SAMPLED:
        raise PrivacyError(f"{MOST_SAMPLED // size:,} such records can be drawn at once; got {count:,}.")


def _numbers(name: str, key: str, given: Any, count: int, size: int) -> np.ndarray:
    if given is None and count > 1:
        raise PrivacyError(f"The schema has {count} {key}, so fit needs {name}.")
    found = np.zeros(size, int) if given is None else np.asarray(given)
    if found.shape != (size,) or found.dtype.kind not in "biuf" or not np.isin(found, np.arange(count)).all():
        raise PrivacyError(f"{name} must hold a whole number from 0 to {count - 1} for each image, as {key}={count}.")
    return found.astype(np.int64)
