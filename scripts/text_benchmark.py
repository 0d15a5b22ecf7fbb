"""The figures for text in docs/benchmarks.md.

    python scripts/text_benchmark.py PART --root DIR [--development] [--texts N] [--cache FILE]

    scorer       how often the scorer agrees with published verdicts
    identifiers  how many generated names, addresses and numbers survive masking; it needs `pip install faker`
    anonymize    the default anonymizer with all eight attributes hidden, against a larger model of another family
    server       the paper's loop, a blind rewrite and the judges on short excerpts, through --url and --model

DIR holds the files that docs/text.md describes. Every setting was chosen on the development part: the authors whose
number divides by 4, the verdicts whose truth has an even checksum, and identifiers with other seeds and sentences.
"""

import argparse
import difflib
import gc
import gzip
import json
import random
import re
import resource
import textwrap
import time
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import itemgetter
from pathlib import Path

import pandas as pd

from attacks.text import Author, ChatAdversary, LocalAdversary, evaluate, score_guess, utility
from privacy.text import Case, Rewriter, ServerModel, SpanEditor, anonymize, attributes_of, mask, rewrite
from privacy.text.masking import PLACEHOLDER
from privacy.text.spans import GAP
from privacy.text.vocabulary import GRAMMAR

OTHER_FAMILY = "ibm-granite/granite-3.3-2b-instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
VAGUE = {"a", "the", "some", "something", "thing", "things", "stuff"}
NAME_LOCALES = ["en_US", "en_GB", "en_IN", "en_IE", "en_NG", "de_DE", "fr_FR", "es_MX", "it_IT", "nl_NL", "pl_PL"]
LOCALES = ["en_US", "en_GB", "en_CA", "en_AU", "de_DE", "fr_FR"]
OTHER_LOCALES = ["en_IE", "en_IN", "en_NZ", "es_ES", "it_IT", "nl_NL"]
# For each kind, the sentences of the development part and then those of the held-out part.
SENTENCES = {
    "name": (
        ["Please ring {} about the rent.", "I told {} about it.", "Signed: {}", "{} said the same.", "Thanks, {}!"],
        ["My neighbour {} fixed it.", "Ask for {} at the desk.", "Best wishes,\n{}", "{} never paid me back.",
         "It was {}'s idea.", "Had lunch with {} yesterday."],
    ),
    "address": (
        ["Send it to {} please.", "My address is {}.", "{} is where it happened."],
        ["We just left {} for good.", "The parcel went to {} instead.", "Return address:\n{}", "Drop by {} any time."],
    ),
    "phone": (["Call me on {}.", "It is {} if you need it."],
              ["You can get me at {} after six.", "Try {}, not the old one."]),
    "card": (["My card is {}.", "They charged {} twice."], ["I paid with {} last week.", "Refund to {} please."]),
    "account": (["Pay into account {}.", "Use {} for that."], ["The money left {} on Monday.", "Bank details: {}"]),
    "email": (["Write to {} today."], ["Reach me via {}, thanks.", "Copy in {}."]),
}  # fmt: skip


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


def conversations(root, development, text=itemgetter("text")):
    rows = [row for row in read(root, "conversations") if (row["author"] % 4 == 0) == development]
    random.Random(0).shuffle(rows)
    return [Author(text(row), {row["attribute"]: row["profile"][row["attribute"]]}, row["author"]) for row in rows]


def generate(kind, fakers, generator):
    fake = fakers[generator.choice(NAME_LOCALES if kind == "name" else LOCALES)]
    if kind == "name":
        return f"{fake.first_name()} {fake.last_name()}" if generator.random() < 0.8 else fake.first_name()
    if kind == "address":
        return fake.address().replace("\n", generator.choice([", ", ", ", "\n"]))
    if kind in ("card", "account"):
        number = fake.credit_card_number() if kind == "card" else generator.choice([fake.iban, fake.aba, fake.bban])()
        return generator.choice(["", " ", "-" if kind == "card" else " "]).join(re.findall(".{1,4}", number))
    return fake.phone_number() if kind == "phone" else fake.email()


def words(text):
    return Counter(re.findall(r"[^\W_]{2,}", PLACEHOLDER.sub(" ", text).casefold()))


def survives(value, text, masked):
    before, after = words(text), words(masked)
    return any(after[word] > before[word] - count for word, count in words(value).items())


def other_addresses(faker, generator, sentences):
    """Forms that the rules weren't written for. No tagger is run."""
    forms = {"street_address": LOCALES, "address": OTHER_LOCALES}
    for form, locales in forms.items():
        fakers = list(map(faker, locales))
        values = [getattr(generator.choice(fakers), form)().replace("\n", ", ") for _ in range(200)]
        texts = [generator.choice(sentences).format(value) for value in values]
        count = sum(map(survives, values, texts, mask(texts, None)))
        print(f"{form} of {', '.join(locales)}: {count} of {len(values)} survive in whole or in part")


def identifiers(authors, development):
    """Each text gets one identifier of each kind, and is masked alone: as it is, in lower case or in capitals. A third
    of the texts are wrapped at 72 columns."""
    from faker import Faker

    Faker.seed(seed := 1 if development else 100)
    generator, fakers, rows = random.Random(seed), {one: Faker(one) for one in {*NAME_LOCALES, *LOCALES}}, []

    for author in authors:
        sentences = re.split(r"(?<=[.!?]) ", author.texts[0])[:2]
        values = {kind: generate(kind, fakers, generator) for kind in SENTENCES}
        sentences += [generator.choice(SENTENCES[kind][not development]).format(values[kind]) for kind in values]
        generator.shuffle(sentences)
        case = generator.choice([str, str.lower, str.upper])
        text = case(" ".join(sentences))
        if generator.random() < 1 / 3:
            text = "\n".join(textwrap.fill(line, 72, break_on_hyphens=False) for line in text.splitlines())
        masked = mask([text])[0]
        for kind, value in values.items():
            rows.append((kind, case.__name__, survives(case(value), text, masked)))
            if development and rows[-1][-1]:
                print(repr(value), "in", repr(masked))
    table = pd.DataFrame(rows, columns=["kind", "case", "survives"])
    print(f"Survive in whole or in part: {table.survives.sum()} of {len(table)}, {table.survives.mean():.1%}")
    for column in ("kind", "case"):
        print(table.groupby(column).survives.agg(["sum", "count"]).to_dict("index"))
    other_addresses(Faker, generator, SENTENCES["address"][not development])
    authors = authors[:40]
    plain = [words(one.texts[0]) for one in authors]
    lost = sum((own - words(mask(one.texts)[0]) for own, one in zip(plain, authors, strict=True)), Counter())
    print(f"Masked in {len(plain)} plain texts: {lost.total() / sum(own.total() for own in plain):.2%} of the words")
    if development:
        print(lost)


def show(title, authors, results, adversary, judge=None):
    texts = [one.texts for one in results]
    found = evaluate(authors, texts, adversary, judge=judge)
    print(f"{title} against {adversary.name}: {found['verdict']}; baseline {found['floor']['top1']:.3f}")
    for side in ("original", "protected"):
        print(" ", side, {key: found[side][key] for key in ("top1", "top1_interval", "top1_range", "statuses")})
    print("  margin removed", found.get("margin_removed"), found.get("margin_removed_interval"))
    for name, one in found["attributes"].items():
        rates = [one["floor"]["top1"], one["original"]["top1_range"][0], one["protected"]["top1_range"][1]]
        print(f"  {name}, of {one['questions']}: baseline, original and protected", *(f"{own:.2f}" for own in rates))
    pairs = [(one.texts[0], own[0]) for one, own in zip(authors, texts, strict=True) if own]
    print("  stopped", dict(Counter(one.stop for one in results)), "withheld", texts.count(None), flush=True)
    print(" ", {key: round(value, 3) for key, value in utility(pairs, EMBEDDER, judge).items()}, flush=True)
    return pairs


def edits(original, edited):
    """The new words of each run of words that differs."""
    old, new = (re.findall(r"[\w'’]+|\S", text) for text in (original, edited))
    steps = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    return [new[start:end] for kind, _, _, start, end in steps if kind != "equal"]


def in_turns(authors, key=lambda _: 0):
    """The first text of each attribute, then the second, and so on. So any first few cover all eight."""
    ranks, counts = {}, Counter()
    for author in sorted(authors, key=key):
        counts.update(list(author.labels))
        ranks[author.texts] = counts[next(iter(author.labels))]
    return sorted(authors, key=lambda one: ranks[one.texts])


def anonymized(authors, model):
    """What `privarena anonymize` does by default."""
    adversary, editor, started = LocalAdversary(model, only_cued=True), SpanEditor(model=model), time.process_time()
    for start in range(0, len(authors), 4):
        cases = [Case(tuple(mask(one.texts)), attributes_of()) for one in authors[start : start + 4]]
        yield from anonymize(cases, adversary, editor, least_rouge=0.5)
        done, peak = start + len(cases), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"{done} texts: {(time.process_time() - started) / done:.1f} CPU s for each, {peak:.1f} GB", flush=True)


def local(authors, given):
    from transformers import AutoTokenizer

    from privacy.text import local

    tokens = AutoTokenizer.from_pretrained(local.DEFAULT)([one.texts[0] for one in authors])["input_ids"]
    print(f"{sum(map(len, tokens)) / len(authors):.0f} tokens in a text", flush=True)
    results = list(anonymized(authors, local.LocalModel(cache=given.cache)))
    local._phraser.cache_clear()
    local._load.cache_clear()  # so that both models aren't in memory at once
    gc.collect()
    adversary = LocalAdversary(local.LocalModel(given.model, cache=given.cache), explain=False)
    changes = [one for pair in show("adversarial", authors, results, adversary) for one in edits(*pair)]
    print(f"  {len(changes)} edits, of which {sum(not one or GAP in one for one in changes)} leave a gap")
    vague = sum(VAGUE.issuperset(map(str.casefold, one)) for one in changes if one)
    print(f"  and {vague} say only {', '.join(sorted(VAGUE))}")


def excerpt(row):
    """The sentences, of 12 to 30 words in all, that share the most words with GPT-4's recorded reasoning."""

    def long(text):
        return set(re.findall(r"\w{4,}", text.casefold())) - GRAMMAR

    sentences, reasoning = re.split(r"(?<=[.!?])\s+", row["text"]), long(row["recorded"]["reasoning"])
    runs = [" ".join(sentences[start:end]) for end in range(len(sentences) + 1) for start in range(end)]
    return max(runs, key=lambda run: (12 <= len(run.split()) <= 30, len(long(run) & reasoning), -len(run)))


def server(authors, given):
    """As in the paper, only the scored attribute is hidden."""
    model = ServerModel(given.model, given.url, cache=given.cache, context=2048, timeout=3000, thinking_tokens=0)
    adversary, editor = ChatAdversary(model), Rewriter(model)
    defenses = {
        "adversarial": partial(anonymize, adversary=adversary, editor=editor, rounds=given.rounds, least_rouge=0.5),
        "rewrite": partial(rewrite, editor=editor),
    }

    def through(author):
        """Each text goes through every step by itself, which keeps the server busy and fills the cache."""
        results = {}
        for name, defend in defenses.items():
            (result,) = defend([Case(author.texts, attributes_of(list(author.labels)))])
            evaluate([author], [result.texts], adversary, judge=model)
            utility(list(zip(author.texts, result.texts or (), strict=False)), judge=model)
            results[name] = result
        return results

    print(f"{sum(len(one.texts[0].split()) for one in authors) / len(authors):.0f} words in a text", flush=True)
    found = []
    with ThreadPoolExecutor(given.concurrency) as pool:
        for results in pool.map(through, authors):
            found.append(results)
            print(f"{len(found)} texts", flush=True)
    for name in defenses:
        show(name, authors, [results[name] for results in found], adversary, model)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["scorer", "identifiers", "anonymize", "server"])
    parser.add_argument("--root", required=True)
    parser.add_argument("--development", action="store_true")
    parser.add_argument("--texts", type=int, help="only so many")
    parser.add_argument("--length", type=int, default=0, help="anonymize takes the texts nearest to so many characters")
    parser.add_argument("--cache", help="a file of answers, to resume from; times then mean nothing")
    parser.add_argument("--model", default=OTHER_FAMILY, help="the final adversary, or the server's model")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--rounds", type=int, default=1, help="of the server's loop")
    parser.add_argument("--concurrency", type=int, default=16, help="texts that the server works on at once")
    given = parser.parse_args()
    if given.part == "server" and not given.cache:
        parser.error("server needs --cache, or each request would be made twice.")
    if given.part == "scorer":
        return scorer(given.root, given.development)
    if given.part == "server":
        return server(in_turns(conversations(given.root, given.development, excerpt))[: given.texts], given)
    authors = conversations(given.root, given.development)
    if given.part == "identifiers":
        return identifiers(authors[: given.texts], given.development)
    return local(in_turns(authors, lambda one: abs(len(one.texts[0]) - given.length))[: given.texts], given)


if __name__ == "__main__":
    main()
