"""The record of every noisy step that was released."""

import secrets
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from privacy.errors import PrivacyError, require_choice, require_count, require_positive

FORMAT = 1
NEIGHBOURS = {"poisson": "add_remove", "shuffle": "zero_out"}


class Gaussian(NamedTuple):
    """`times` uses of the Gaussian mechanism, each on a Poisson sample drawn at `sample_rate`."""

    sample_rate: float
    noise_multiplier: float
    times: int


@dataclass(frozen=True)
class Sampling:
    """How batches are drawn. The loader samples from this object and the ledger accounts from it."""

    scheme: str
    dataset_size: int
    batch_size: int

    def __post_init__(self) -> None:
        require_choice("The sampling scheme", self.scheme, NEIGHBOURS)
        require_count("dataset_size", self.dataset_size)
        if require_count("batch_size", self.batch_size) > self.dataset_size:
            raise PrivacyError(
                f"batch_size={self.batch_size} is larger than the data set ({self.dataset_size} records), "
                f"so the sample rate would pass 1. Use a batch size of at most {self.dataset_size}."
            )

    @property
    def rate(self) -> float:
        return self.batch_size / self.dataset_size

    @property
    def neighbours(self) -> str:
        return NEIGHBOURS[self.scheme]

    def event(self, noise_multiplier: float, times: int) -> Gaussian:
        """The cost of `times` Poisson steps, or of `times` shuffled epochs, which get no amplification."""
        return Gaussian(self.rate if self.scheme == "poisson" else 1.0, noise_multiplier, times)


@dataclass
class Segment:
    """Consecutive steps with the same settings. `epoch` numbers the shuffle, and is None under Poisson sampling."""

    noise_multiplier: float
    max_grad_norm: float
    epoch: int | None = None
    steps: int = 1

    def __post_init__(self) -> None:
        require_positive("noise_multiplier", self.noise_multiplier, or_zero=True)
        require_positive("max_grad_norm", self.max_grad_norm)
        require_count("steps", self.steps)


@dataclass
class Entry:
    """One private optimizer's steps, and what was observed of the assumptions behind them."""

    sampling: Sampling
    clipping: str
    denoiser: str | None = None
    noise: str = "entropy"  # or "cryptographic", or "seeded"
    unit: str = "example"
    segments: list[Segment] = field(default_factory=list)
    checks: dict[str, str] = field(default_factory=dict)  # of "sampling", "model" and "loss"; see observations.py
    id: str = field(default_factory=lambda: secrets.token_hex(16))

    @property
    def steps(self) -> int:
        return sum(segment.steps for segment in self.segments)

    def charge(self, step: Segment) -> None:
        last = self.segments[-1] if self.segments else None
        if last is not None and vars(last) | {"steps": step.steps} == vars(step):
            last.steps += step.steps
        else:
            self.segments.append(step)

    def events(self, *pending: Segment) -> list[Gaussian]:
        segments = [*self.segments, *pending]
        if self.sampling.scheme == "poisson":
            return [self.sampling.event(segment.noise_multiplier, segment.steps) for segment in segments]
        # A record is in one batch of each shuffle: at worst, the one with the least noise.
        least: dict[int | None, float] = {}
        for segment in segments:
            least[segment.epoch] = min(segment.noise_multiplier, least.get(segment.epoch, segment.noise_multiplier))
        return [self.sampling.event(noise, 1) for noise in least.values()]


class Ledger:
    """Entries that compose under one neighbour relation. Nothing ever takes a step out of it."""

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}

    @property
    def steps(self) -> int:
        return sum(entry.steps for entry in self.entries.values())

    @property
    def used(self) -> list[Entry]:
        return [entry for entry in self.entries.values() if entry.segments]

    def require_compatible(self, sampling: Sampling) -> None:
        for entry in self.used:
            if entry.sampling.neighbours != sampling.neighbours:
                raise PrivacyError(
                    f"The ledger holds steps with {entry.sampling.neighbours} neighbours ({entry.sampling.scheme} "
                    f"sampling), which don't compose with {sampling.neighbours} ({sampling.scheme}). "
                    "Keep poisson_sampling the same for all training on one data set."
                )

    def add(self, entry: Entry) -> None:
        self.require_compatible(entry.sampling)
        self.entries[entry.id] = entry

    def merge(self, other: "Ledger") -> None:
        """Take in a stored ledger. Two copies of one entry are the same history, and the longer one stands."""
        for entry in other.used:
            known = self.entries.get(entry.id)
            if known is None or known.steps < entry.steps:
                self.add(entry)

    def events(self, *, without: Entry | None = None) -> list[Gaussian]:
        return combine([event for entry in self.used if entry is not without for event in entry.events()])

    def to_dict(self) -> dict[str, Any]:
        entries = [{"kind": "training", "neighbours": e.sampling.neighbours, **asdict(e)} for e in self.used]
        return {"format": FORMAT, "entries": entries}

    @classmethod
    def from_dict(cls, stored: Any) -> "Ledger":
        ledger = cls()
        try:
            if stored["format"] != FORMAT:
                raise PrivacyError(f"it has format {stored['format']!r}, and this version reads format {FORMAT}")
            for fields in map(dict, stored["entries"]):
                require_choice("An entry's kind", fields.pop("kind"), ["training"])
                sampling = Sampling(**fields.pop("sampling"))
                require_choice("Its neighbours", fields.pop("neighbours"), [sampling.neighbours])
                segments = [Segment(**segment) for segment in fields.pop("segments")]
                ledger.add(Entry(sampling, segments=segments, checks=dict(fields.pop("checks")), **fields))
        except (KeyError, TypeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise PrivacyError(f"The stored privacy ledger can't be read: {cause}.") from error
        return ledger


def combine(events: list[Gaussian]) -> list[Gaussian]:
    """The same composition, with equal mechanisms counted together."""
    counts: Counter[tuple[float, float]] = Counter()
    for rate, noise, times in events:
        counts[rate, noise] += times
    return [Gaussian(rate, noise, times) for (rate, noise), times in sorted(counts.items()) if times]
