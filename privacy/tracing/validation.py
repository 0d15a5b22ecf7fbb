"""`engine.validate`: each example's unclipped gradient, alone and beside different neighbours."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.data import DataLoader

from privacy.core import nested
from privacy.core.clipping import BatchGradients
from privacy.core.factors import precise
from privacy.core.model_state import Attributes
from privacy.core.per_record import as_loss
from privacy.core.randomness import RandomState
from privacy.core.records import read_loader
from privacy.core.sampler import BatchPosition
from privacy.errors import PrivacyError
from privacy.tracing.batches import IssuedBatches
from privacy.tracing.checks import layer_problems
from privacy.tracing.graph import Graph
from privacy.tracing.independence import MixingError
from privacy.tracing.loader import PrivateLoader
from privacy.tracing.observations import Validation
from privacy.tracing.padding import ExampleShapes
from privacy.tracing.penalty import is_same_penalty
from privacy.tracing.recorder import Recorder, Recording, recorder_of
from privacy.tracing.replay import modes_kept, turn_dropout_off
from privacy.tracing.scaling import is_short

_EXAMPLES, _SCANNED = 12, 1000
_COUPLED = (
    "The loss couples examples: an example's gradient beside others differs from its gradient alone. Look for a mean "
    "over the batch's tokens, nodes or weights, a sum declared as a mean (or the reverse), mixup, terms that compare "
    "examples, a penalty on the weights that depends on the batch or its size, or unmasked padding (noise moves an "
    "embedding's padding row off zero). The loss must be the {} of one term for each example. "
    "Rounding can look the same when outputs are huge, so scale any large features."
)
_RANDOM = (
    "The loss is random even with dropout off, so it is checked only in part. To check it whole, validate it with "
    "the randomness turned off, and leave in whatever involves several examples."
)
_ROUNDED = (
    "In 16 bits, batches of different shapes round differently, so the loss is checked only to 5%. To check it "
    "closely, validate it in float32."
)
_CLOSE, _LOOSE = 1e-3, 5e-2  # tolerances, for float32 and for 16 bits


@dataclass(frozen=True)
class Finding:
    """`kind` is "problem" for what voids the guarantee, "unchecked" for what might, and "slow" for what is exact."""

    kind: str
    message: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


@dataclass
class Result(Validation):
    findings: list[Finding] = field(default_factory=list)

    def note(self, kind: str, message: object) -> None:
        if (finding := Finding(kind, str(message))) not in self.findings:
            self.findings.append(finding)


def validate(
    module: nn.Module, loader: DataLoader[Any], loss: Callable[..., Tensor], batch_dim: int, reduction: str
) -> Result:
    result = Result(loss)
    for problem in layer_problems(module):
        result.note("problem", problem)
    loader = loader.original if isinstance(loader, PrivateLoader) else loader
    try:
        indices = read_loader(loader)[0]
    except PrivacyError as error:
        result.note("problem", error)
        if not hasattr(getattr(loader, "dataset", None), "__len__"):
            return result
        indices = np.arange(len(loader.dataset))  # type: ignore[arg-type]
    with _borrowed(module, batch_dim, reduction) as recorder:
        records = _varied(loader.dataset, indices)
        trial = _Trial(recorder, records, lambda some: loader.collate_fn(nested.copied(some)), loss)
        for layer in module.modules():  # already reported; set aside, so that the rest can be checked
            layer.training = layer.training and not isinstance(layer, _BatchNorm)
        if trial.records and not any(layer_problems(module)):
            _try(trial, result)
    return result


def _varied(dataset: Any, indices: Any) -> list[Any]:
    """Records that differ as much as may be: the smallest and the largest, then the rarest labels, then any."""
    scanned = np.random.default_rng(0).permutation(indices)[:_SCANNED].tolist()
    traits = {index: _traits(dataset[index]) for index in scanned}
    counts = Counter(labels for _, labels in traits.values())
    by_size = sorted(scanned, key=lambda index: traits[index][0])
    by_label = {traits[index][1]: index for index in sorted(scanned, key=lambda index: counts[traits[index][1]])}
    chosen = [*by_size[:1], *list(by_label.values())[: _EXAMPLES // 2], *scanned[:_EXAMPLES]]
    return [dataset[index] for index in dict.fromkeys([*chosen[: _EXAMPLES - 1], *by_size[-1:], *chosen])][:_EXAMPLES]


def _traits(record: Any) -> tuple[int, tuple[int, ...]]:
    """A record's size, and its single whole numbers."""
    if isinstance(record, Mapping) or nested.is_graph(record):
        record = tuple((record if isinstance(record, Mapping) else record.to_dict()).values())
    parts = record if isinstance(record, tuple | list) else [record]
    arrays = [part for part in parts if isinstance(part, Tensor | np.ndarray | np.integer | int)]
    sizes = [int(np.prod(np.shape(part))) for part in arrays]
    single = [
        part.item() if hasattr(part, "item") else part for part, size in zip(arrays, sizes, strict=True) if size == 1
    ]
    lengths = sum(len(part) for part in parts if isinstance(part, str | list | tuple))
    return sum(sizes) + lengths, tuple(int(value) for value in single[:8] if float(value).is_integer())


def _try(trial: "_Trial", result: Result) -> None:
    recorder, everyone = trial.recorder, list(range(len(trial.records)))
    try:
        recording = trial.record(everyone)
        for parameter, name in recorder.trainable().items():
            if parameter in recording.slow:
                result.note(
                    "slow", f"{name} is used in a way that has no rule, so its per-example gradients are formed."
                )
        for name in recorder.planner.irregular:
            result.note("slow", f"The rows at {name} follow no fixed pattern, so every step probes for their owners.")
        status, doubt = _status(trial, everyone), _RANDOM
        if status == "checked" and trial.tolerance == _LOOSE:  # batches of one shape round alike
            status, doubt = {True: "checked", False: "broken", None: "unchecked"}[trial.ignores_neighbours()], _ROUNDED
    except PrivacyError as error:
        result.note("problem", error)
        result.mixes = isinstance(error, MixingError) or None
        return
    result.mixes, result.has_penalty = False, recording.penalty is not None
    result.losses = dict.fromkeys(trial.forms if status == "broken" else recording.loss_forms, status)
    shapes_of = ExampleShapes(trial.collate, lambda times: trial.records[:1] * times)
    shapes = {shapes_of(trial.collate([record])) for record in trial.records}
    result.padding_checked = status == "checked" and len(shapes) > 1
    if status == "broken":
        result.note("problem", _COUPLED.format(recorder.reduction))
    elif status == "unchecked":
        result.note("unchecked", doubt)


def _status(trial: "_Trial", everyone: list[int]) -> str:
    """Randomness is first held fixed while neighbours change, and then turned off so that examples can go alone."""
    groups = [group for group in (everyone, everyone[::3], everyone[1::2], everyone[-2:]) if len(group) > 1]

    def compared_alone(passed: str) -> str:
        return passed if all(map(trial.agrees, groups)) else "broken"

    if not trial.is_random(everyone):
        return compared_alone("checked")
    if (apart := trial.ignores_neighbours()) is False:
        return "broken"
    turn_dropout_off(trial.recorder.module)
    if not trial.is_random(everyone):
        return compared_alone("checked")
    trial.recorder.module.eval()  # which may turn off mixup too, so it counts only beside the test of neighbours
    if trial.is_random(everyone):
        return "broken" if trial.scales_with_batch(everyone) else "unchecked"
    return compared_alone("checked" if apart else "unchecked")


@dataclass
class _Trial:
    recorder: Recorder
    records: list[Any]
    collate: Callable[[list[Any]], Any]
    loss: Callable[..., Tensor]
    forms: set[str] = field(default_factory=set)
    tolerance: float = _CLOSE
    packs: bool = False

    def record(self, members: list[int]) -> Recording:
        """The engine's per-example gradients for a batch of these records."""
        self.recorder.clear()
        batch = self.collate([self.records[member] for member in members])
        draw = self.recorder.draws.issue(batch, len(members), BatchPosition(0, 0))
        try:
            loss = self._loss(batch)
            if any(map(is_short, (graph := Graph(loss)).nodes)):
                self.tolerance = _LOOSE
            self.packs |= any(call.packs for call in graph.calls)
            loss.backward()
        finally:
            draw.spend()
        if self.recorder.refusal or self.recorder.recording is None:
            raise PrivacyError(self.recorder.refusal or "The loss doesn't come from the model's forward pass.")
        self.forms |= self.recorder.recording.loss_forms
        return self.recorder.recording

    def ignores_neighbours(self) -> bool | None:
        """With the global generators put back, do the first examples keep their norms when the rest are replaced?

        None where the random draws can't be made to repeat, as when the batch's shape or its order changes.
        """
        third = len(self.records) // 3
        a, b, c = ([*range(part * third, (part + 1) * third)] for part in range(3))
        pairs = [(a + b, a + c), (b + c, b + a), (c + a, c + b)]  # a slight coupling may show in few records
        pairs += [(first, first[:third] + second[-1:] * third) for first, second in pairs]  # which moves a mean further
        pairs = [pair for pair in pairs if third and self._shapes(pair[0]) == self._shapes(pair[1])]
        if not pairs or self.sorts():
            return None
        for first, second in itertools.islice(itertools.cycle(pairs), 8):  # mixup is often applied to some batches only
            state, norms = RandomState(), []
            for members in (first, first, second):
                state.restore()
                norms.append(self._norms(self.record(members).gradients, len(members))[:third])
            same = [norms[0].allclose(other, rtol=_CLOSE, atol=1e-12, equal_nan=True) for other in norms[1:]]
            if not all(same):
                is_shifted = self.packs and self.is_random(first)  # masks on packed rows follow the others' lengths
                return False if same[0] and not is_shifted else None
        return True

    def _shapes(self, members: list[int]) -> list[torch.Size]:
        return [tensor.shape for tensor in nested.tensors(self.collate([self.records[member] for member in members]))]

    def sorts(self) -> bool:
        """Whether the collator makes one batch of two different records, in whichever order it gets them."""
        state = RandomState()

        def collated(*members: int) -> list[Tensor]:
            state.restore()
            return nested.tensors(self.collate([self.records[member] for member in members]))

        def is_same(one: list[Tensor], other: list[Tensor]) -> bool:
            return len(one) == len(other) and all(
                a.to_dense().equal(b.to_dense()) for a, b in zip(one, other, strict=True)
            )

        return any(
            is_same(pair := collated(0, other), collated(other, 0)) and not is_same(pair, collated(0, 0))
            for other in range(1, len(self.records))
        )

    def scales_with_batch(self, members: list[int]) -> bool:
        """Whether gradients in a batch are about its size times, or over, what they are alone, whatever the draws."""

        def ratio() -> float:
            together = self._norms(self.record(members).gradients, len(members))
            alone = torch.cat([self._norms(self.record([member]).gradients, 1) for member in members])
            return float((together.sort().values / alone.sort().values).log().nanmedian())

        return len(members) >= 8 and all(abs(ratio()) > 0.7 * math.log(len(members)) for _ in range(4))

    @staticmethod
    def _norms(batch: BatchGradients, count: int) -> Tensor:
        squares = (held.squared_norms().cpu() for held in batch.parameters.values())
        return batch.gain * sum(squares, torch.zeros(count, dtype=torch.float64)).sqrt()

    def is_random(self, members: list[int]) -> bool:
        values = torch.stack([self._loss(self.collate([self.records[i] for i in members])).detach() for _ in range(6)])
        return not values.allclose(values[:1], rtol=1e-6, atol=0, equal_nan=True)

    def agrees(self, members: list[int]) -> bool:
        """Compare with ordinary autograd on each example alone: every norm, and a weighted sum of the gradients.

        A collator may sort the batch, so nothing goes by row: as in clipping, a gradient's weight follows its norm.
        """
        recording = self.record(members)
        batch, penalty = recording.gradients, recording.penalty
        if penalty and not is_same_penalty(penalty, self.record(members[-1:]).penalty):
            return False
        if not (parameters := list(batch.parameters)):
            return True
        found = self._norms(batch, len(members))
        usable = found.isfinite()
        typical = float(found[usable].mean().nan_to_num(0)) + 1e-30

        def weight(norms: Tensor) -> Tensor:
            return (0.5 + typical / (typical + norms)).where(norms.isfinite(), 0)

        gaps = [precise(torch.zeros(one.shape, dtype=one.dtype, device=one.device)) for one in parameters]
        for parameter, gap in zip(parameters, gaps, strict=True):
            batch.parameters[parameter].add_to(gap, (batch.gain * weight(found)).to(gap.device), bool(usable.all()))
        expected = torch.zeros_like(found)
        for position, member in enumerate(members):
            loss = self._loss(self.collate([self.records[member]]))
            alone = torch.autograd.grad(penalty.taken_from(loss) if penalty else loss, parameters, allow_unused=True)
            pairs = [(gap, part.to_dense()) for gap, part in zip(gaps, alone, strict=True) if part is not None]
            expected[position] = _norm([part for _, part in pairs])
            if expected[position].isfinite():
                for gap, part in pairs:
                    gap.sub_(part, alpha=float(weight(expected[position])))
        found, expected = (norms[norms.isfinite()].sort().values for norms in (found, expected))
        if len(found) != len(expected):
            return False
        size = float(expected.norm()) + 1e-30
        close = (found - expected).abs() <= self.tolerance * (expected + 0.01 * size)
        return bool(close.all()) and _norm(gaps) <= self.tolerance * size

    def _loss(self, batch: Any) -> Tensor:
        module = self.recorder.module
        device = next(module.parameters()).device
        return as_loss(self.loss)(module, nested.replace(batch, lambda tensor: tensor.to(device)))


def _norm(parts: list[Tensor]) -> float:
    return float(sum(float(torch.linalg.vector_norm(part, dtype=torch.float64)) ** 2 for part in parts) ** 0.5)


@contextmanager
def _borrowed(module: nn.Module, batch_dim: int, reduction: str) -> Iterator[Recorder]:
    """Record `module` for a while, then leave it, its gradients and the global generators as they were."""
    owner, random = recorder_of(module), RandomState()
    ready = [parameter for parameter in module.parameters() if not nn.parameter.is_lazy(parameter)]
    gradients = {parameter: parameter.grad for parameter in ready}
    buffers = {buffer: buffer.clone() for buffer in module.buffers() if not nn.parameter.is_lazy(buffer)}
    # Noise will move every trainable zero, so none may hide a coupling now: an embedding's padding row, or a new head.
    zeros = {parameter: parameter.data for parameter in ready if parameter.requires_grad and (parameter == 0).any()}
    for parameter, values in zeros.items():
        parameter.data = values.where(values != 0, 0.05 * torch.randn_like(values))
    recorder, attributes = (
        Recorder(module, lambda: list(ready), IssuedBatches(), batch_dim, reduction),
        Attributes(module),
    )
    recorder.applies_writes = False
    recorder.attach()
    try:
        with torch.enable_grad(), modes_kept(module):
            yield recorder
    finally:
        recorder.detach()
        if owner:
            owner.attach()
        attributes.restore()
        random.restore()
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        for buffer, values in (buffers | zeros).items():
            buffer.data = values
