"""The record of everything noisy that was released."""

import secrets
from collections.abc import Collection
from copy import copy
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from typing import Any

from privacy._moved import forwarder
from privacy.accounting.events import THRESHOLD, Event, combine
from privacy.errors import PrivacyError, require_choice, require_count, require_positive, require_probability

FORMAT = 1
NEIGHBOURS = {"poisson": "add_remove", "shuffle": "zero_out", "banded": "add_remove"}
STATISTICS = "statistics"
_OPTIONAL = {"settings", "commitment", "delta"}  # of an entry's fields
_LASTING = ("broken", "failed", "rewritten", "public")
BY_PERSON = "add_remove_person"  # it neither implies nor follows from a relation of single records
BY_EDGE, BY_DIRECTED_EDGE = "add_remove_edge", "add_remove_directed_edge"
EDGE_UNITS = {BY_EDGE: "edge", BY_DIRECTED_EDGE: "directed edge"}
BY_NODE, NODE = "add_remove_node", "node"  # with its edges, which the other nodes' records may show
GRAPH_UNITS = EDGE_UNITS | {BY_NODE: NODE}
AGGREGATION = "aggregation"  # the origin of noisy sums over a graph


class Basis(StrEnum):
    """Why one record can move a step's sum by no more than the bound."""

    CONSTRUCTION = "construction"  # the engine ran the loop, and showed the loss one record at a time
    TESTING = "testing"  # someone else ran it, and at best the engine tested it


@dataclass(frozen=True)
class Sampling:
    """How batches are drawn. The loader samples from this object and the ledger accounts from it.

    Under "banded", each record is in one of `bands` groups, and the steps sample the groups in turn. A round of that
    many steps costs one Poisson step at `bands` times the rate (Choquette-Choo et al., arXiv 2306.08153, Theorem 4).
    """

    scheme: str
    dataset_size: int
    batch_size: int
    bands: int = 1

    def __post_init__(self) -> None:
        require_choice("The sampling scheme", self.scheme, NEIGHBOURS)
        require_count("dataset_size", self.dataset_size)
        if require_count("batch_size", self.batch_size) > self.dataset_size:
            raise PrivacyError(
                f"batch_size={self.batch_size} is larger than the data set ({self.dataset_size} records), "
                f"so the sample rate would pass 1. Use a batch size of at most {self.dataset_size}."
            )
        if (require_count("bands", self.bands) > 1) != (self.scheme == "banded"):
            raise PrivacyError("Banded noise takes 2 bands or more, and poisson_sampling=True.")
        if self.bands * self.batch_size > self.dataset_size:
            raise PrivacyError(
                f"With bands={self.bands}, each group would be sampled at a rate above 1. Use at most "
                f"{self.dataset_size // self.batch_size} bands (records over batch size), or a smaller batch."
            )

    @property
    def rate(self) -> float:
        return self.batch_size / self.dataset_size

    @property
    def neighbours(self) -> str:
        return NEIGHBOURS[self.scheme]

    def event(self, noise_multiplier: float, times: int) -> Event:
        """The cost of `times` Poisson steps, banded rounds, or shuffled epochs, which get no amplification."""
        rate = 1.0 if self.scheme == "shuffle" else self.bands * self.batch_size / self.dataset_size
        return Event(rate, noise_multiplier, times)

    def steps_per_use(self, batches: int) -> int:
        return batches if self.scheme == "shuffle" else self.bands


@dataclass
class Segment:
    """Consecutive steps with the same settings. `epoch` numbers the shuffle or the banded round, if any."""

    noise_multiplier: float
    max_grad_norm: float
    epoch: int | None = None
    steps: int = 1

    def __post_init__(self) -> None:
        _require_noise(self.noise_multiplier)
        require_positive("max_grad_norm", self.max_grad_norm)
        _require_steps(self.steps)


@dataclass(frozen=True)
class Commitment:
    """A plan of so many `uses`, paid for in advance: a stop that depends on noisy results, as early stopping does,
    saves no ε. All entries with its `id` draw on it, and a step beyond it is refused. With 0 uses, there is no plan."""

    uses: int = 0
    id: str = field(default_factory=lambda: secrets.token_hex(16))

    def __post_init__(self) -> None:
        require_count("The planned uses", self.uses, least=0)


@dataclass
class Entry:
    """One private optimizer's steps, and what was observed of the assumptions behind them.

    `settings` is for the report to show, and has no bearing on ε. A run with noisy means has a `commitment`.
    """

    sampling: Sampling
    clipping: str
    denoiser: str | None = None
    noise: str = "entropy"  # or "cryptographic", or "seeded"
    unit: str = "example"
    segments: list[Segment] = field(default_factory=list)
    checks: dict[str, str] = field(default_factory=dict)  # marks of "sampling", "model" and "loss", and the "basis"
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    settings: dict[str, str] = field(default_factory=dict)
    commitment: Commitment | None = None

    @property
    def steps(self) -> int:
        return sum(segment.steps for segment in self.segments)

    @property
    def neighbours(self) -> str:
        return {"user": BY_PERSON, NODE: BY_NODE}.get(self.unit, self.sampling.neighbours)

    @property
    def basis(self) -> Basis:
        return Basis.CONSTRUCTION if self.checks.get("basis") == Basis.CONSTRUCTION else Basis.TESTING

    @property
    def dataset_size(self) -> int:
        return self.sampling.dataset_size

    def copy(self) -> "Entry":
        return replace(self, segments=[copy(segment) for segment in self.segments], checks=dict(self.checks))

    def uses(self, *pending: Segment) -> int:
        """Of the mechanism: Poisson steps, banded rounds, or shuffled epochs."""
        if self.sampling.scheme == "poisson":
            return self.steps + len(pending)
        return len({segment.epoch for segment in (*self.segments, *pending)})

    def charge(self, step: Segment) -> None:
        last = self.segments[-1] if self.segments else None
        if last is not None and vars(last) | {"steps": step.steps} == vars(step):
            last.steps += step.steps
        else:
            self.segments.append(step)

    def events(self, *pending: Segment) -> list[Event]:
        segments = [*self.segments, *pending]
        if self.sampling.scheme == "poisson":
            return [self.sampling.event(segment.noise_multiplier, segment.steps) for segment in segments]
        # A record is in one batch of each shuffle or round: at worst, the one with the least noise.
        least: dict[int | None, float] = {}
        for segment in segments:
            least[segment.epoch] = min(segment.noise_multiplier, least.get(segment.epoch, segment.noise_multiplier))
        return [self.sampling.event(noise, 1) for noise in least.values()]


@dataclass(frozen=True)
class DeclaredEntry:
    """Mechanisms that no engine watched: a plan, an Opacus history, or a release that its maker described.

    `schedule` holds [noise multiplier, uses] pairs. A use is one Poisson step, one release, or one epoch of
    `steps_per_use` shuffled batches. "statistics" are noisy counts that this package takes of the training records,
    such as those behind a learned schema. `delta` is the part of δ that their thresholds use. An "aggregation" is
    this package's noisy sums over a graph's edges, of vectors that it made itself.
    """

    name: str
    origin: str  # "plan", "opacus", "release", "statistics" or "aggregation"
    schedule: list[list[Any]]
    sample_rate: float = 1.0
    mechanism: str = "gaussian"
    neighbours: str = "add_remove"
    steps_per_use: int = 1
    dataset_size: int | None = None
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    noise: str | None = None  # as an `Entry`'s, where an aggregator drew it
    delta: float = 0.0

    def __post_init__(self) -> None:
        require_choice("origin", self.origin, ["plan", "opacus", "release", STATISTICS, AGGREGATION])
        if self.delta:
            require_probability("The δ of a threshold", self.delta)
        require_choice("mechanism", self.mechanism, ["gaussian", "laplace"] if self.sample_rate == 1 else ["gaussian"])
        require_choice("neighbours", self.neighbours, [*NEIGHBOURS.values(), "replace_one", BY_PERSON, *GRAPH_UNITS])
        require_count("steps_per_use", self.steps_per_use)
        if self.dataset_size is not None:
            require_count("dataset_size", self.dataset_size)
        if not 1e-12 <= require_positive("sample_rate", self.sample_rate) <= 1:
            raise PrivacyError(f"sample_rate must lie between 1e-12 and 1; got {self.sample_rate!r}.")
        if self.sample_rate < 1 and self.neighbours == "replace_one":
            raise PrivacyError("A sampled release must be stated for add_remove neighbours.")
        for noise, uses in self.schedule:
            _require_noise(noise)
            _require_steps(uses)

    @property
    def steps(self) -> int:
        return self.steps_per_use * sum(uses for _, uses in self.schedule)

    def events(self) -> list[Event]:
        noisy = [Event(self.sample_rate, noise, uses, self.mechanism) for noise, uses in self.schedule]
        return noisy + [Event(1.0, self.delta, 1, THRESHOLD)] * bool(self.delta)


def is_statistics(entry: Entry | DeclaredEntry) -> bool:
    return isinstance(entry, DeclaredEntry) and entry.origin == STATISTICS


def is_aggregation(entry: Entry | DeclaredEntry) -> bool:
    return isinstance(entry, DeclaredEntry) and entry.origin == AGGREGATION


class Ledger:
    """Entries that compose under one neighbour relation. Nothing ever takes a step out of it."""

    def __init__(self, *entries: Entry | DeclaredEntry) -> None:
        self.entries: dict[str, Entry | DeclaredEntry] = {}
        for entry in entries:
            self.add(entry)

    @property
    def steps(self) -> int:
        return sum(entry.steps for entry in self.entries.values())

    @property
    def used(self) -> list[Entry | DeclaredEntry]:
        return [entry for entry in self.entries.values() if entry.steps]

    @property
    def neighbours(self) -> str | None:
        return next((entry.neighbours for entry in self.entries.values() if entry.steps), None)

    @property
    def is_broken(self) -> bool:
        """Whether an assumption is known not to hold, so that there is no guarantee."""
        return any(isinstance(entry, Entry) and "broken" in entry.checks.values() for entry in self.used)

    @property
    def basis(self) -> Basis:
        bases = {
            entry.basis if isinstance(entry, Entry) else Basis.CONSTRUCTION if is_aggregation(entry) else Basis.TESTING
            for entry in self.used
            if not is_statistics(entry)
        }
        return Basis.CONSTRUCTION if bases == {Basis.CONSTRUCTION} else Basis.TESTING

    def require_compatible(self, neighbours: str) -> None:
        if {self.neighbours, neighbours} == {BY_PERSON, "add_remove"}:
            raise PrivacyError(
                "Steps that protect whole users don't compose with steps that protect single records, and this ledger "
                "would hold both. Give user_ids, or a table's ids, in every run on one data set, and when resuming."
            )
        if self.neighbours not in (None, neighbours):
            remedy = "Keep poisson_sampling, the use of ids and the neighbours of releases the same for one data set."
            if GRAPH_UNITS.keys() & {self.neighbours, neighbours}:
                remedy = "A graph's ledger holds nodes or one kind of edge, and nothing else. Give each unit its own."
            raise PrivacyError(
                f"The ledger holds steps with {self.neighbours} neighbours, which don't compose with {neighbours}. "
                + remedy
            )

    def add(self, entry: Entry | DeclaredEntry) -> None:
        self.require_compatible(entry.neighbours)
        self.entries[entry.id] = entry

    def merge(self, other: "Ledger") -> None:
        """Take in a stored ledger. Two copies of one entry are the same history, and the longer one stands."""
        for entry in other.used:
            known = self.entries.get(entry.id)
            if known is None or known.steps < entry.steps:
                self.add(entry.copy() if isinstance(entry, Entry) else entry)
            for one in (known, entry):  # these marks can come with no further step, and none is ever lifted
                if isinstance(one, Entry) and isinstance(kept := self.entries[entry.id], Entry):
                    kept.checks |= {
                        name: mark
                        for name, mark in one.checks.items()
                        if mark in _LASTING and kept.checks.get(name) != "broken"
                    }

    def events(self, *, without: Entry | None = None) -> list[Event]:
        return combine(event for entry in self.used if entry is not without for event in entry.events())

    def sharing(self, commitment: Commitment | None) -> list[Entry]:
        return [one for one in self.used if commitment and isinstance(one, Entry) and one.commitment == commitment]

    def unused(self, *, but: Collection[Commitment | None] = ()) -> list[Event]:
        """What is paid for and hasn't been taken."""
        found = []
        for plan in dict.fromkeys(one.commitment for one in self.used if isinstance(one, Entry)):
            if plan and plan not in but and (left := plan.uses - sum(one.uses() for one in self.sharing(plan))) > 0:
                first = self.sharing(plan)[0]
                found.append(first.sampling.event(first.segments[0].noise_multiplier, left))
        return found

    def charged(self) -> list[Event]:
        """What ε is stated for: the events that took place, and those that a run is committed to."""
        return combine([*self.events(), *self.unused()])

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, "entries": [stored_form(entry) for entry in self.used]}

    @classmethod
    def from_dict(cls, stored: Any, name: str = "The stored privacy ledger") -> "Ledger":
        ledger = cls()
        try:
            if stored["format"] != FORMAT:
                raise PrivacyError(f"it has format {stored['format']!r}, and this version reads format {FORMAT}")
            if not isinstance(stored["entries"], list):
                raise PrivacyError("its entries aren't a list")
            for entry in map(_entry, map(dict, stored["entries"])):
                if entry.id in ledger.entries:
                    raise PrivacyError("two entries have the same id")
                ledger.add(entry)
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise PrivacyError(f"{name} can't be read: {cause}.") from error
        return ledger


def stored_form(entry: Entry | DeclaredEntry) -> dict[str, Any]:
    if isinstance(entry, DeclaredEntry):
        return {"kind": "stated", **{key: one for key, one in asdict(entry).items() if one or key != "delta"}}
    segments = [dict(vars(segment)) for segment in entry.segments]  # asdict is slow on a long schedule
    return {
        "kind": "training",
        "neighbours": entry.neighbours,
        **{key: one for key, one in asdict(replace(entry, segments=[])).items() if one or key not in _OPTIONAL},
        "sampling": {key: value for key, value in vars(entry.sampling).items() if (key, value) != ("bands", 1)},
        "segments": segments,
    }


def _entry(fields: dict[str, Any]) -> Entry | DeclaredEntry:
    require_choice("An entry's kind", kind := fields.pop("kind"), ["training", "stated"])
    if kind == "stated":  # version 0.1 wrote none, as it had no aggregator
        fields.setdefault("noise", None)
    # No default may stand in for a lost field: it could be the costly one.
    if (
        missing := (Entry if kind == "training" else DeclaredEntry).__dataclass_fields__.keys()
        - fields.keys()
        - _OPTIONAL
    ):
        raise KeyError(min(missing))
    if kind == "stated":
        return DeclaredEntry(**fields)
    sampling, neighbours = Sampling(**fields.pop("sampling")), fields.pop("neighbours")
    segments = [Segment(**{key: one[key] for key in Segment.__dataclass_fields__}) for one in fields.pop("segments")]
    fields["settings"] = {str(name): str(text) for name, text in dict(fields.get("settings", {})).items()}
    fields["commitment"] = Commitment(**fields["commitment"]) if fields.get("commitment") else None
    entry = Entry(sampling, segments=segments, checks=dict(fields.pop("checks")), **fields)
    require_choice("Its neighbours", neighbours, [entry.neighbours])
    if any((segment.epoch is None) != (sampling.scheme == "poisson") for segment in segments):
        raise PrivacyError(f"its segments' epochs don't suit {sampling.scheme} sampling")
    return entry


def _require_noise(noise: object) -> None:
    if require_positive("noise_multiplier", noise, or_zero=True) > 1e12:
        raise PrivacyError(f"noise_multiplier can be 1e12 at most; got {noise!r}.")


def _require_steps(steps: object) -> None:
    if require_count("steps", steps) > 10**12:
        raise PrivacyError(f"steps can be 1e12 at most; got {steps!r}.")


__getattr__ = forwarder(__name__)
