"""A report's figures, put into words."""

from typing import Any

from privacy.accounting.ledger import (
    BY_PERSON,
    GRAPH_UNITS,
    Basis,
    DeclaredEntry,
    Entry,
    Ledger,
    is_aggregation,
    is_statistics,
)
from privacy.accounting.rounding import round_up, shown
from privacy.reporting import graphs
from privacy.reporting.assumptions import AUDITED, wording
from privacy.reporting.chart import Chart
from privacy.reporting.render import Document, Section

Figures = dict[str, Any]
_Rows = list[tuple[str, str]]
_CHANGES = {"add_remove": "adding or removing", "zero_out": "zeroing the gradient of", "replace_one": "replacing"}
_CHANGES[BY_PERSON] = "adding or removing all the records of"
_CHANGES |= dict.fromkeys(GRAPH_UNITS, _CHANGES["add_remove"])
LARGEST_DELTA = 1e-3
_TERMS = [
    ("ε and δ", "One record can make any outcome at most e^ε times as likely, give or take a probability of δ."),
    ("PLD and RDP", "Two ways to add up the privacy loss of many steps. Each gives an upper bound."),
    ("AUC", "How often an attack ranks a member above a non-member. Guessing gives 0.5."),
    ("μ", "A member is as hard to spot as a shift of μ in unit Gaussian noise. Regret is this picture's error."),
]
_ABOUT = {"dataset": "Data set", "owner": "Owner", "purpose": "Purpose", "date": "Date"}
_MOST_ENTRIES, _MOST_SEGMENTS = 20, 6


def tier(epsilon: float, delta: float) -> str:
    """The customary tiers of Ponomareva et al. 2023, arXiv 2303.00654, which presume a small δ."""
    if delta > LARGEST_DELTA:
        return "weak"
    return "strong" if epsilon <= 1 else "reasonable" if epsilon <= 10 else "weak"


def summary(figures: Figures) -> list[str]:
    """Three short parts, for a reader who isn't a specialist."""
    entries, statuses = figures["ledger"]["entries"], [one["status"] for one in figures["assumptions"]]
    if figures["epsilon"] is None:
        broken = [one["detail"] for one in figures["assumptions"] if one["status"] == "broken"]
        cause = broken[0] if broken else "At least one step added no noise."
        return ["This release has no privacy guarantee.", cause, "Treat it as being as confidential as the data."]
    if not entries:
        return ["Nothing has been released yet.", "So no privacy has been spent.", "Ask again after the first step."]
    subject = "The planned release would be" if entries[0].get("origin") == "plan" else "This release is"
    found = shown(round_up(100 * figures["risk"]["tpr_at_fpr"]["0.01"], 1))
    share = "all" if found == "100" else f"at most {found} in 100"
    audited = "no audit of these settings was conclusive" if figures["audits"] else "no audit was run"
    vouched = any(one["claim"] == AUDITED and one["status"] == "checked" for one in figures["assumptions"])
    if vouched or any(audit["kind"] == "one_run" for audit in figures["audits"]):
        audited = "an audit found no more leakage than is claimed"
    attack = (
        "Someone who tries to tell whose data was used, and wrongly names 1 in 100 of those whose data wasn't, can "
        f"find {share} of those whose data was, whatever else they know."
    )
    if graphs.is_of_edges(_entries(figures)):
        attack = (
            "Someone who tests the release for one edge, and raises a false alarm 1 time in 100 where it is absent, "
            f"can find it in {share} cases where it is present, beyond what the public features and labels suggest."
        )
    return [
        f"{subject} differentially private at ε = {shown(figures['epsilon'])} and δ = {figures['delta']:g}, which by "
        f"custom counts as {figures['tier']} protection for {_unit(figures)}.",
        attack,
        f"{_basis(figures)} Of its {len(statuses)} assumptions, {statuses.count('checked') or 'none'} "
        f"{'is' if statuses.count('checked') < 2 else 'are'} backed by design or by a test, and {audited}.",
    ]


def _entries(figures: Figures) -> list[Entry | DeclaredEntry]:
    return Ledger.from_dict(figures["ledger"]).used


def _basis(figures: Figures) -> str:
    entries = _entries(figures)
    if figures["basis"] == Basis.CONSTRUCTION and all(map(is_aggregation, entries)):
        return "The guarantee holds by construction: the engine read the edges only through noisy sums."
    if figures["basis"] == Basis.CONSTRUCTION:
        return "The guarantee holds by construction: the engine ran the loop, and showed the loss one record at a time."
    if any(isinstance(entry, Entry) and entry.basis == Basis.TESTING for entry in entries):
        return "The guarantee rests on testing, which can miss a fault: the engine traced a loop over whole batches."
    return "The guarantee takes some or all of the steps as they were described to the ledger."


def document(figures: Figures) -> Document:
    proved = figures["epsilon"] is not None
    headline = f"ε = {shown(figures['epsilon'])} at δ = {figures['delta']:g}" if proved else "No privacy guarantee"
    entries = _entries(figures)
    about = [(_ABOUT.get(key, key), text) for key, text in figures.get("about", {}).items()]
    sections = [Section("About", [*about, ("Made with", f"Privarena {figures['versions']['privarena']}")])]
    sections += [_guarantee(figures)] if proved else []
    if figures["risk"]:
        sections.append(_meaning(figures["risk"]))
    sections.append(Section("Audits", [row for audit in figures["audits"] for row in _audit(audit)]))
    sections.append(
        Section("Assumptions", [(one["claim"], f"{wording(one)}: {one['detail']}") for one in figures["assumptions"]])
    )
    for number, entry in enumerate(entries[:_MOST_ENTRIES], 1):
        title = "The plan" if isinstance(entry, DeclaredEntry) and entry.origin == "plan" else "What ran"
        rows = _training(entry) if isinstance(entry, Entry) else _stated(entry)
        sections.append(Section(f"{title} ({number} of {len(entries)})" if len(entries) > 1 else title, rows))
    if len(entries) > _MOST_ENTRIES:
        sections.append(Section("What else ran", [(f"{len(entries) - _MOST_ENTRIES} more", "listed in the JSON copy")]))
    utility = [(name, f"{value:.4g}") for name, value in figures["utility"].items()]
    sections += [_scope(figures), Section("Utility, which carries no noise", utility)]
    sections.append(Section("The files that this is about, by SHA-256", list(figures.get("files", {}).items())))
    of_edges = [("Record and member", "Here, an edge, and one that is in the graph.")] * graphs.is_of_edges(entries)
    sections.append(Section("Terms", _TERMS + of_edges if proved else []))
    sections.append(Section("To check this report", [("Save it as JSON, then", "privarena account report=FILE.json")]))
    shown_sections = [section for section in sections if section.rows]
    return Document("Privacy report", headline, " ".join(figures["summary"]), figures["warnings"], shown_sections)


def _unit(figures: Figures) -> str:
    units = {entry.get("unit") for entry in figures["ledger"]["entries"]}
    unit, size = "graph" if units == {"graph"} else "record", figures["analysis"]["group_size"]
    unit = "person" if any(one["neighbours"] == BY_PERSON for one in figures["ledger"]["entries"]) else unit
    unit = graphs.unit(_entries(figures)) or unit
    return f"any one {unit}" if size == 1 else f"any group of {size} {unit}s"


def _guarantee(figures: Figures) -> Section:
    rows = [
        ("Protects against", f"{_CHANGES[figures['neighbours']]} {_unit(figures)}"),
        ("Accountant", f"{figures['accountant']} (dp-accounting {figures['versions']['dp-accounting']})"),
        ("Customary tier", f"{figures['tier']} (ε ≤ 1 is strong, ε ≤ 10 reasonable, and above that weak)"),
    ]
    if tuning := figures["analysis"]["tuning"]:
        rows.append(
            ("Includes tuning", f"the best of a {tuning['distribution']} number of runs, {tuning['runs']:g} on average")
        )
    if picked := figures.get("picked"):
        total = "no ε" if picked["epsilon"] is None else f"ε = {shown(picked['epsilon'])}"
        rows.append(("If picked from its sweep", f"{total}, for all {picked['releases']} releases together"))
    charts = []
    if figures["epsilon_by_steps"]:
        by_steps, by_delta = figures["epsilon_by_steps"], figures["epsilon_by_delta"]
        charts.append(Chart("ε over steps", "steps", "ε", [[0, 0], *by_steps], by_steps[::-2][::-1]))
        charts.append(Chart("ε against δ", "δ", "ε", by_delta, by_delta, log_x=True))
    return Section("Guarantee", rows, charts)


def _meaning(risk: Figures) -> Section:
    rows = [
        (f"At {100 * float(fpr):g}% false positives", f"finds at most {100 * tpr:.3f}% of members")
        for fpr, tpr in risk["tpr_at_fpr"].items()
    ]
    rows += [("Advantage (TPR − FPR)", f"at most {risk['advantage']:g}"), ("AUC", f"at most {risk['auc']:g}")]
    if fit := risk["gdp"]:
        mu = f"μ = {fit['mu']:g} for false-positive rates from {fit['least_fpr']:g}"
        quality = "a good fit" if fit["regret"] < 0.01 else "a poor fit, so prefer the figures above"
        rows.append(("μ-GDP, of all steps together", f"{mu}; regret {fit['regret']:g}, {quality}"))
    title = "Members found, at most (dotted: chance)"
    chart = Chart(
        title, "false-positive rate", "true-positive rate", risk["roc"], [], log_x=True, log_y=True, diagonal=True
    )
    return Section("The best possible membership attack", rows, [chart])


def _audit(audit: Figures) -> _Rows:
    counts, verdict = audit["counts"], "REFUTED" if audit["refuted"] else "consistent"
    confidence = f"{100 * (1 - counts['significance']):g}% confidence"
    if audit["kind"] == "canary":
        trials = sum(one["absent"] + one["present"] for one in counts["trials"])
        claim = f"claimed μ = 1/σ = {audit['claimed_mu']:g}: {verdict}" if audit["claimed_mu"] else "nothing claimed"
        return [("Canary gradients, μ of one step", f"measured μ ≥ {audit['mu']:g} on {audit['where']}; {claim} "
                 f"({trials:,} trials, {confidence})")]  # fmt: skip
    claimed = audit["claimed_epsilon"]
    claim = "nothing claimed" if claimed is None else f"claimed ε = {shown(claimed)}: {verdict}"
    return [
        ("One run", f"measured ε ≥ {audit['epsilon']:g}; {claim} ({counts['canaries']:,} canaries, {confidence})"),
        ("One run, as f-DP", f"measured μ ≥ {audit['mu']:g}, or ε ≥ {audit['gaussian_epsilon']:g} if the curve is "
         "Gaussian. One run catches gross faults only."),
    ]  # fmt: skip


def _scope(figures: Figures) -> Section:
    trust = ("Trust", "Whoever runs the training sees the raw data. Everyone else sees only what is covered.")
    if graphs.is_of_edges(_entries(figures)):
        return Section("Scope", [
            trust,
            ("Covered", "The edges, in the noisy sums above and in all weights and predictions that come of them."),
            ("Not covered", "The nodes, their features and their labels; audits, attack scores and counts of edges; "
             "settings chosen by any of those; any other run."),
        ])  # fmt: skip
    is_sampled = any(one["kind"] == "training" or one["origin"] != "release" for one in figures["ledger"]["entries"])
    size = "the size of the data set and of each batch; " * (figures["neighbours"].startswith("add_") and is_sampled)
    tuning = "" if figures["analysis"]["tuning"] else "settings chosen by looking at results; "
    has_counts = any(one.get("origin") == "statistics" for one in figures["ledger"]["entries"])
    statistics = "other statistics" if has_counts else "statistics"
    of_graph = "how records were cut from one network"
    if graphs.conditions(_entries(figures)):
        of_graph = "a node's own prediction and noisy sums"
    return Section("Scope", [
        trust,
        ("Covered", "Every noisy gradient, optimizer state, set of weights and release from the steps above."),
        ("Not covered", f"Losses, metrics and one-run audits on the private data; {statistics} used to preprocess it; "
         f"{of_graph}; {tuning}{size}any other run."),
    ])  # fmt: skip


def _training(entry: Entry) -> _Rows:
    sampling, bounds = entry.sampling, [segment.max_grad_norm for segment in entry.segments]
    batches = f"Poisson, at rate {sampling.batch_size}/{sampling.dataset_size} = {sampling.rate:.6g}"
    batches += ", over users" * (entry.unit == "user")
    if sampling.scheme == "shuffle":
        batches = f"{sampling.dataset_size} records shuffled, with no amplification; epochs: {entry.uses()}"
    elif sampling.scheme == "banded":
        batches += (
            f", from {sampling.bands} groups in turn, with noise correlated over as many steps. Accounted as "
            f"{entry.uses()} Poisson steps at rate {sampling.bands * sampling.rate:.6g}"
        )
    return [
        (
            "Loop",
            "the engine's, on one record at a time" if entry.basis == Basis.CONSTRUCTION else "traced, on batches",
        ),
        ("Sampling", batches),
        ("Steps", str(entry.steps)),
        ("Noise multiplier", _schedule([(segment.noise_multiplier, segment.steps) for segment in entry.segments])),
        ("Clipping", f"{entry.clipping}, {'from' if entry.clipping == 'adaptive' else 'to'} norm {_span(bounds)}"),
        ("Denoiser", f"{entry.denoiser}, which neither adds nor costs privacy" if entry.denoiser else "none"),
        *entry.settings.items(),
    ]


def _stated(entry: DeclaredEntry) -> _Rows:
    noise = ("Noise multiplier", _schedule([(noise, uses * entry.steps_per_use) for noise, uses in entry.schedule]))
    sampling = f"Poisson, at rate {entry.sample_rate:.6g}" if entry.sample_rate < 1 else "none: every record, each time"
    threshold = [("Part of δ, for its thresholds", f"{entry.delta:g}")] * bool(entry.delta)
    if is_statistics(entry):
        return [("Noisy counts", entry.name), noise, *threshold]
    if is_aggregation(entry):
        return [("Noisy aggregation", entry.name), ("Hops", str(entry.steps)), noise]
    if entry.origin == "release":
        return [
            ("Release", entry.name),
            ("Sampling", sampling),
            (f"{entry.mechanism.title()} draws", str(entry.steps)),
            noise,
            *threshold,
        ]
    if entry.neighbours == "zero_out":
        sampling = f"shuffled, with no amplification; epochs: {entry.steps // entry.steps_per_use}"
    size = [("Records", str(entry.dataset_size))] if entry.dataset_size else []
    return [*size, ("Sampling", sampling), ("Steps", str(entry.steps)), noise]


def _schedule(segments: list[tuple[float, int]]) -> str:
    noises = [noise for noise, _ in segments]
    if len(set(noises)) == 1:
        return _span(noises)
    if len(segments) > _MOST_SEGMENTS:
        return f"{_span(noises)}, in {len(segments)} segments that the JSON copy lists"
    return ", then ".join(f"{noise:.6g} for {steps} steps" for noise, steps in segments)


def _span(values: list[float]) -> str:
    return f"{values[0]:.6g}" if len(set(values)) == 1 else f"{min(values):.6g} to {max(values):.6g}"
