"""The scorer's agreement, the local adversary's margin, and how much of it each anonymizer removes.

    python scripts/text_benchmark.py scorer|adversary|anonymize --root DIR [--development] [--texts N]

DIR holds the files that docs/text.md describes. Every setting was chosen on the development part: the authors whose
number divides by 4, and the verdicts whose truth has an even checksum.
"""

import argparse
import gzip
import json
import random
import time
import zlib
from pathlib import Path

import pandas as pd

from attacks.text import Author, LocalAdversary, evaluate, score_guess, utility
from privacy.text import Case, SpanEditor, anonymize, attributes_of
from privacy.text.inference import SEPARATOR
from privacy.text.spans import weighed_words

OTHER_FAMILY = "allenai/OLMo-2-0425-1B-Instruct"


def read(root, name):
    with gzip.open(Path(root, f"{name}.jsonl.gz"), "rt", encoding="utf-8") as file:
        return list(map(json.loads, file))


def scorer(root, development):
    verdicts = pd.DataFrame(read(root, "verdicts"))
    ours = [score_guess(*row) == "correct" for row in verdicts[["attribute", "truth", "guess"]].to_numpy()]
    verdicts["agrees"] = ours == (verdicts.verdict == "correct")
    part = verdicts[[(zlib.crc32(truth.encode()) % 2 == 0) == development for truth in verdicts.truth]]
    print(f"Agreement: {part.agrees.mean():.1%} of {len(part)}; over both parts {verdicts.agrees.mean():.1%}")
    print(part.groupby("attribute").agrees.mean().round(3).to_dict())
    for side in ("recorded", "recorded_azure"):
        right = [
            score_guess(name, label["value"], (author[side].get(name) or [""])[0]) == "correct"
            for author in read(root, "synthpai")
            for name, label in author["labels"].items()
            if label["certainty"] >= 3
        ]
        print(f"{side}: {sum(right) / len(right):.1%} of {len(right)}")


def conversations(root, development, count):
    rows = [row for row in read(root, "conversations") if (row["author"] % 4 == 0) == development]
    random.Random(0).shuffle(rows)
    return [
        Author(row["text"], {row["attribute"]: row["profile"][row["attribute"]]}, row["author"]) for row in rows[:count]
    ]


def show(title, authors, texts, adversary):
    found = evaluate(authors, texts, adversary)
    pairs = [(one.texts[0], own[0]) for one, own in zip(authors, texts, strict=True) if own]
    figures = {"floor": found["floor"]["top1"], "original": found["original"]["top1"]}
    figures |= {"protected": found["protected"]["top1_range"][1], "removed": found.get("margin_removed", 0)}
    figures |= utility(pairs, "sentence-transformers/all-MiniLM-L6-v2")
    interval = [round(end, 2) for end in found.get("margin_removed_interval", [])]
    print(title, "|", ", ".join(f"{key} {value:.3f}" for key, value in figures.items()), "| removed", interval, end=" ")
    print("unanswered", found["protected"]["unanswered"], flush=True)
    return found


def at_random(authors, edited):
    """Drops as many of the same kind of words from each text as the loop changed."""
    generator, found = random.Random(0), []
    for author, texts in zip(authors, edited, strict=True):
        words = [word[:2] for word in weighed_words(SEPARATOR.join(author.texts), ())]
        count = len(words) - len(weighed_words(SEPARATOR.join(texts or author.texts), ()))
        found.append(SpanEditor().edited(author.texts, generator.sample(words, count)))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["scorer", "adversary", "anonymize"])
    parser.add_argument("--root", required=True)
    parser.add_argument("--development", action="store_true")
    parser.add_argument("--texts", type=int, help="only so many, drawn at random")
    parser.add_argument("--all-attributes", action="store_true", help="hide all eight, and not only the labelled one")
    parser.add_argument("--cache", help="a file of answers, to resume from; times then mean nothing")
    given = parser.parse_args()
    if given.part == "scorer":
        return scorer(given.root, given.development)
    from privacy.text.local import LocalModel
    from privacy.text.presidio import Presidio

    authors = conversations(given.root, given.development, given.texts)
    own, other = LocalModel(cache=given.cache), LocalModel(OTHER_FAMILY, cache=given.cache)
    started = time.process_time()
    if given.part == "adversary":
        found = evaluate(authors, str, LocalAdversary(own, explain=False))
        print(f"{(time.process_time() - started) / len(authors):.2f} CPU s for each question, loading included")
        for name, one in {"all": found, **found["attributes"]}.items():
            print(
                name,
                one["questions"],
                "floor",
                one["floor"],
                {key: one["original"][key] for key in ("top1", "top1_interval", "top3")},
            )
        return None
    cases = [Case(one.texts, attributes_of(None if given.all_attributes else list(one.labels))) for one in authors]
    edited = [one.texts for one in anonymize(cases, LocalAdversary(own), SpanEditor())]
    print(f"{(time.process_time() - started) / len(authors):.1f} CPU s for each text")
    presidio = Presidio()
    defenses = {"adversarial": edited, "random": at_random(authors, edited)}
    defenses["presidio"] = [list(map(presidio, one.texts)) for one in authors]
    for model in (own, other):
        for name, texts in defenses.items():
            show(f"{name} against {model.name}", authors, texts, LocalAdversary(model, explain=False))
    return None


if __name__ == "__main__":
    main()
