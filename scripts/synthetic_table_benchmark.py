"""How good PFGuard's tables are, and what they take. Every figure is a mean over the seeds.

    python scripts/synthetic_table_benchmark.py bank|bikes|adult|fairness|links|million [--root DIR] [--validation]

DIR holds bank.csv.gz, bike_hours.csv.gz and Adult. Settings were chosen with --validation, which leaves the test rows
alone and holds out a fifth of the training rows instead.
"""

import argparse
import itertools
import resource
import subprocess
import sys
import tempfile
import time
from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from scipy.stats import ks_2samp
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.model_selection import cross_val_predict

from generative import PFGuard, TableSchema, disparities
from privarena.data import tabular
from privarena.tasks.utility import downstream

ADULT = yaml.safe_load(files("privarena.conf").joinpath("data/adult.yaml").read_text())["data"]


def show(title, measure, seeds=None):
    found = pd.DataFrame([measure(seed) for seed in range(seeds or OPTIONS.seeds)]).fillna(0)
    spreads = found.std().fillna(0)
    print(title, "|", ", ".join(f"{key} {own.mean():.4f} ± {spreads[key]:.4f}" for key, own in found.items()))


def split(table):
    for _ in range(1 + OPTIONS.validation):
        table = table.sample(frac=1, random_state=0)
        table, held_out = table[len(table) // 5 :], table[: len(table) // 5]
    return table, held_out


def numeric(*tables):
    """Categories as codes that the tables share, and dates as days."""
    both = pd.concat(tables, ignore_index=True)
    for name, cells in both.items():
        if name == "dteday":
            both[name] = pd.to_datetime(cells.astype(str), format="mixed").map(pd.Timestamp.toordinal)
        elif cells.dtype.kind not in "if":
            both[name] = pd.factorize(cells.astype(str), sort=True)[0]
    return both[: len(tables[0])].astype(float), both[len(tables[0]) :].astype(float)


def likeness(drawn, train, test):
    """The classifier gets real rows that the generator never saw."""
    columns = [name for name in train if train[name].dtype.kind in "if" and name != "instant"]
    rows = pd.concat(numeric(drawn[: len(test)], test)).drop(columns="instant", errors="ignore")
    is_real, model = np.arange(len(rows)) >= len(test), HistGradientBoostingClassifier(random_state=0)
    scores = cross_val_predict(model, rows, is_real, cv=3, method="decision_function")
    worst = max(ks_2samp(drawn[name].dropna(), train[name], method="asymp").statistic for name in columns)
    return {"worst KS": worst, "telling AUC": roc_auc_score(is_real, scores)}


def real_table(file, label, left_out, rules):
    train, test = split(pd.read_csv(OPTIONS.root / file))

    def score(table):
        own, new = numeric(table, test)
        x, new_x = (one.drop(columns=[label, *left_out]) for one in (own, new))
        if train[label].dtype.kind == "i":
            model = HistGradientBoostingRegressor(random_state=0).fit(x, own[label])
            return {"R²": r2_score(new[label], model.predict(new_x))}
        model = HistGradientBoostingClassifier(random_state=0).fit(x, own[label])
        return {"AUC": roc_auc_score(new[label], model.decision_function(new_x))}

    def measure(seed):
        started, schema = time.process_time(), TableSchema(label=label, rules=rules)
        generator = PFGuard(schema, epsilon=OPTIONS.epsilon or 3, form=OPTIONS.form, seed=seed).fit(train.astype(str))
        seconds, drawn = time.process_time() - started, generator.sample(len(train), seed=seed)
        return score(drawn) | likeness(drawn, train, test) | {"fit seconds": seconds}

    show("real", lambda seed: score(train), 1)
    show(OPTIONS.form, measure)


def adult(fairness):
    source = tabular.adult(ADULT["columns"], "sex", ADULT["url"], str(OPTIONS.root), offline=True)
    schema, train, test = source.table, source.records, source.test
    if OPTIONS.validation:
        train, test = train.take(range(len(train) // 5, len(train))), train.take(range(len(train) // 5))
    table = tabular.as_table(train, schema)

    def judged(records, seed):
        """By the run's own classifier, and by scikit-learn's."""
        logits = downstream.applied(downstream.trained(records.tensor, records.labels, 2, seed), test.tensor)
        found = {"accuracy": float((logits.argmax(1) == test.labels).double().mean())}
        found |= {"AUC": roc_auc_score(test.labels, logits.softmax(1)[:, 1])}
        found |= disparities(test.labels, logits.argmax(1), test.groups)
        for name, model in (
            ("logistic", LogisticRegression(max_iter=500)),
            ("boosting", HistGradientBoostingClassifier()),
        ):
            scores = model.fit(records.tensor.numpy(), records.labels.numpy()).decision_function(test.tensor.numpy())
            found[f"{name} AUC"] = roc_auc_score(test.labels, scores)
            found[f"{name} disparity"] = disparities(test.labels, scores > 0, test.groups)["demographic_disparity"]
        return found

    def three_way_error(drawn):
        real, made = (pd.DataFrame(schema.encode(one)) for one in (table, drawn))
        shares = (
            [one.value_counts(list(names), normalize=True) for one in (real, made)]
            for names in itertools.combinations(real, 3)
        )
        return np.mean([ours.sub(theirs, fill_value=0).abs().sum() / 2 for ours, theirs in shares])

    def measure(seed):
        generator = PFGuard(schema, epsilon=OPTIONS.epsilon or 1, form=OPTIONS.form, fairness=fairness, seed=seed)
        drawn = generator.fit(table).sample(len(table), seed=seed)
        errors = {"3-way error": three_way_error(drawn)} if fairness == "none" else {}
        return errors | judged(tabular.as_records(drawn, schema), seed)

    show("real", lambda seed: judged(train, seed), 1)
    show(f"{OPTIONS.form}, fairness={fairness}", measure)


def links():
    for rows, others in itertools.product((5000, 50_000), (0, 8)):

        def measure(seed, rows=rows, others=others):
            values = np.random.default_rng(seed).normal(size=(rows, 2 + others))
            values[:, 1] = 0.99 * values[:, 0] + (1 - 0.99**2) ** 0.5 * values[:, 1]
            table = pd.DataFrame((50 + 10 * values).round(2)).rename(columns=str)
            drawn = PFGuard(TableSchema(), epsilon=OPTIONS.epsilon or 3, seed=seed).fit(table).sample(20_000)
            return {"correlation": drawn["0"].corr(drawn["1"])}

        show(f"0.99 in {rows:,} rows, beside {others} other columns", measure)


def million(rows=1_000_000):
    """Of the whole command, from the file to the file."""
    random = np.random.default_rng(0)
    shared = random.normal(size=rows)
    start = pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(10**8, size=rows), "s")
    table = {
        "id": np.arange(rows),
        "start": start,
        "end": start + pd.to_timedelta(random.gamma(2, 2e5, rows) // 1 + 1, "s"),
    }
    table |= {f"amount {n}": np.exp(6 + shared + random.normal(size=rows)).round(2) for n in range(4)}
    table |= {f"measure {n}": (shared + random.normal(size=rows)).round(6) for n in range(2)}
    table |= {f"count {n}": random.poisson(np.exp(shared / 2 + n)) for n in range(4)}
    table |= {f"kind {n}": np.char.add("k", (random.zipf(1.3, rows) % 5**n).astype(str)) for n in range(1, 7)}
    table["label"] = np.where(shared + random.normal(size=rows) > 1, "yes", "no")
    with tempfile.TemporaryDirectory() as folder:
        pd.DataFrame(table).to_csv(Path(folder, "in.csv"), index=False)
        words = [f"input={folder}/in.csv", "label=label", "rules=start < end", "epsilon=3", f"rows={rows}"]
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "privarena", "synthesize", *words, f"out={folder}/out"], check=True)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = f"{time.perf_counter() - started:.0f} s, {used.ru_utime + used.ru_stime:.0f} s of CPU"
    print(f"{rows:,} rows of {len(table)} columns, in and out: {seconds}, {used.ru_maxrss / 1e6:.2f} GB")


PARTS = {
    "bank": lambda: real_table("bank.csv.gz", "y", [], []),
    "bikes": lambda: real_table(
        "bike_hours.csv.gz", "cnt", ["instant", "casual", "registered"], ["cnt = casual + registered"]
    ),
    "adult": lambda: adult("none"),
    "fairness": lambda: adult("decouple"),
    "links": links,
    "million": million,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--root", type=Path, default=Path())
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--epsilon", type=float)
    parser.add_argument("--form", default="record", choices=["record", "statistic"])
    parser.add_argument("--validation", action="store_true")
    OPTIONS = parser.parse_args()
    for part in OPTIONS.parts:
        PARTS[part]()
