"""The strength, the false alarms and the cost of `privarena audit`.

    python scripts/audit_benchmark.py PART --root DATA

PART is tables, comments, restaurants, alarms or scale. DATA holds tabular/ and text/.
"""

import argparse
import copy
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier

import privarena


def _line(title: str, found: list[dict]) -> None:
    rates = {name: np.mean([one[name]["tpr_at_fpr"]["0.01"] for one in found]) for name in found[0]}
    print(f"{title}, TPR at 1% FPR:", ", ".join(f"{name} {rate:.1%}" for name, rate in rates.items()), flush=True)


def tables(root: Path) -> None:
    """5,000 members and as many non-members, over three splits."""
    frame = pd.read_csv(root / "tabular/bank.csv.gz")
    x, y = pd.get_dummies(frame.drop(columns="y")), frame["y"]
    models = {
        "Random forest": RandomForestClassifier(random_state=0),
        "Gradient boosting, 400 trees": HistGradientBoostingClassifier(max_iter=400, early_stopping=False),
    }
    for title, model in models.items():
        found = []
        for seed in range(3):
            rows = np.random.default_rng(seed).permutation(len(y))[:10_000]
            chances = model.fit(x.iloc[rows[:5000]], y[rows[:5000]]).predict_proba(x.iloc[rows])
            table = frame.iloc[rows].assign(p_no=chances[:, 0], p_yes=chances[:, 1], member=np.arange(10_000) < 5000)
            found.append(privarena.audit(predictions=table, label="y", member="member").attack["attacks"])
        _line(title, found)


def comments(root: Path) -> None:
    authors = pd.read_json(root / "text/synthpai.jsonl.gz", lines=True)
    _language("SynthPAI's comments", authors["comments"].explode().str.split().str[:24].str.join(" "))


def restaurants(root: Path) -> None:
    _language("E2E's descriptions", pd.read_csv(root / "text/e2e_dev.csv.gz")["ref"])


def _language(title: str, corpus: pd.Series) -> None:
    """distilgpt2 after 3 epochs on 400 texts, with 1,000 others as non-members."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    texts = corpus.dropna().drop_duplicates().sample(1400, random_state=0).tolist()
    base, tokenizer = (kind.from_pretrained("distilbert/distilgpt2") for kind in (AutoModelForCausalLM, AutoTokenizer))
    model, tokenizer.pad_token = copy.deepcopy(base).train(), tokenizer.eos_token
    optimizer, ordered = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), sorted(texts[:400], key=len)
    for start in (int(one) * 8 for _ in range(3) for one in torch.randperm(50)):
        batch = tokenizer(ordered[start : start + 8], padding=True, return_tensors="pt")
        model(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    result = privarena.audit(model=model, base=base, tokenizer=tokenizer, members=texts[:400], non_members=texts[400:])
    _line(f"distilgpt2 on {title} ({result.verdict})", [result.attack["attacks"]])


def _without_a_leak(count: int, seed: int, width: int = 4) -> pd.DataFrame:
    random = np.random.default_rng(seed)
    x = random.normal(size=(count, width)).round(3)
    chance = expit(1.5 * x[:, 0] - x[:, 1] - 2.5)
    given = {"y": (random.random(count) < chance).astype(int), "p_1": chance, "member": random.random(count) < 0.5}
    return pd.DataFrame(x).add_prefix("x").assign(**given, group=random.integers(6, size=count))


def alarms(root: Path) -> None:
    sizes = [200, 600, 2400, 400] * 50
    given = {"label": "y", "member": "member", "group": "group"}
    verdicts = [
        privarena.audit(predictions=_without_a_leak(size, seed), **given).verdict for seed, size in enumerate(sizes)
    ]
    print("Verdicts of 200 audits with no leak:", pd.Series(verdicts).value_counts().to_dict())


def scale(root: Path) -> None:
    for count in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            _without_a_leak(count, 0, 15).to_csv(path := Path(folder, "p.csv"), index=False)
            started = time.perf_counter()
            privarena.audit(predictions=path, label="y", member="member", group="group", out=Path(folder, "out"))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"{count:,} rows: {time.perf_counter() - started:.0f} s, and {peak:.1f} GB at the peak", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (tables, comments, restaurants, alarms, scale)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--root", type=Path, default=Path())
    arguments = parser.parse_args()
    parts[arguments.part](arguments.root)


if __name__ == "__main__":
    main()
