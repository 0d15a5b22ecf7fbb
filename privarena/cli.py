"""The `privarena` command. Each subcommand imports what it needs, so that help starts at once."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

from privacy.errors import PrivacyError
from privarena.errors import UsageError

_ACCOUNT = """\
keys:
  batches   sample_rate=Q, or dataset_size=N batch_size=B;  sampling=poisson | shuffle | full;  drop_last=true | false
  length    steps=T or epochs=E
  noise     noise_multiplier=S, or schedule=S1:T1,S2:T2 (each σ with its steps)
  target    target_epsilon=E, target_advantage=A, or target_tpr=T fpr=F
  question  delta=1e-5  neighbours=add_remove | replace_one  group_size=K  accountant=pld | rdp
  tuning    tuning_runs=MEAN  tuning_distribution=logarithmic | geometric | poisson
  files     report=FILE.json checks a report; ledger=FILE and opacus=FILE report on what ran
  output    out=DIR saves privacy.html, privacy.md and privacy.json

examples:
  privarena account sample_rate=0.01 noise_multiplier=1 steps=1000 delta=1e-5
  privarena account dataset_size=60000 batch_size=256 epochs=20 target_epsilon=3 out=outputs/plan
  privarena account report=outputs/plan/privacy.json"""

_SYNTHESIZE = """\
keys:
  needed    input=FILE or DIR  epsilon=E  out=DIR
  tables    label=COLUMN  group=COLUMN  id=COLUMN (protects each person, not each row)  drop=A,B  file_encoding=cp1252
            schema=FILE.yaml (what is public of the columns; the rest is learned within ε)
            keep=all (also the columns that the schema doesn't list)
            rules="admitted < discharged; total = casual + registered; band follows age"
  images    classes=A,B,C or a count;  for arrays, groups=A,B and pixels=LOW,HIGH
            for folders, size=28x28 (grey, the default) or 32x32x3
  fairness  fairness=balance | decouple | none  reference=FILE or DIR (public and even, if the groups are unknown)
  method    form=record | statistic | neural  teachers=K  components=M  steps=T  seed=0
  output    rows=10000  confidential=DIR (for a table's fidelity page; by default OUT-confidential)
  privacy   delta=1e-5  ledger=FILE  budget=E  secure_mode=true  insecure_noise_seed=N
  more      generator=DIR out=DIR draws more records, at no cost in ε; for tables, given.COLUMN=VALUE fixes a value

A table is CSV, Parquet or Excel. Images are an .npz or .npy file, or a folder for each class. Column names and all
settings must be public. A schema lists the columns to keep: columns: {age: {min: 17, max: 90}, sex: {values: [F, M]}}

examples:
  privarena synthesize input=people.csv label=income group=sex epsilon=1 out=outputs/people
  privarena synthesize generator=outputs/people rows=500 given.sex=F out=outputs/women
  privarena synthesize input=photos classes=cat,dog size=32x32x3 epsilon=8 out=outputs/photos"""

_ANONYMIZE = """\
keys:
  needed    input=FILE (.txt, .jsonl or a table)  out=DIR
  fields    text=text  author=author  together=true | false (all texts are one author's, or each stands alone)
            file_encoding=cp1252 (UTF-8 by default)
  to hide   attributes=age,sex,location,birthplace,education,occupation,income,relationship  or FILE.yaml
  method    defense=adversarial | rewrite | presidio | mask  rounds=3  least_rouge=0.5  pipeline=SPACY
  masking   mask=true (names, addresses and numbers, before any defense)  name_model=NAME | none
  model     model=NAME  device=cpu  writes=true (a local model of 8B or more, which can rewrite)
            context=2048 (8192 with a url or writes=true)
  server    url=URL  allow_remote=true  key_variable=NAME  concurrency=4  timeout=300  retries=2  token_budget=N
            thinking_tokens=4096
  check     final_model=NAME  final_url=URL  final_key_variable=NAME  fail_on_leak=true

Masking downloads a model of 0.4 GB once. With no url, every defense but mask also runs one of 3.4 GB on this machine.
The exit status is 1 if a text is withheld, or with fail_on_leak=true if one is found to leak.

examples:
  privarena anonymize input=posts.jsonl attributes=location,occupation out=outputs/posts
  privarena anonymize input=diary.txt url=http://localhost:11434/v1 model=llama3.1:8b out=outputs/diary"""

_AUDIT = """\
keys:
  any model       predictions=FILE label=COLUMN member=COLUMN  references=FILE,FILE (other models' predictions)
  language model  model=DIR base=NAME members=FILE non_members=FILE  text=COLUMN length=256 device=cpu
  synthetic table synthetic=FILE real=FILE holdout=FILE  label=COLUMN
  tables          group=COLUMN  id=COLUMN  drop=A,B  sensitive=COLUMN (to guess)  file_encoding=cp1252
  output          out=DIR  gate=any exits with 1 unless the verdict is "near chance"; or max_success=S, above S

A predictions file has p_CLASS or logit_CLASS columns, or prediction for a regression. Its other columns are features.
Non-members must come from the same population, and have played no part in training. An audit gives no guarantee.

examples:
  privarena audit predictions=scores.csv label=churn member=in_training group=sex out=outputs/model
  privarena audit model=my-adapter base=distilbert/distilgpt2 members=train.txt non_members=test.txt out=outputs/lm
  privarena audit synthetic=made.csv real=train.csv holdout=test.csv out=outputs/table"""

_PREDICT = """\
keys:
  needed    release=DIR (a run's release folder)  input=FILE (a table, or an .npz of arrays)  out=DIR
  tables    keep=ID,NAME copies these columns into the result  file_encoding=cp1252

A missing column is an error. A value that the release doesn't know counts as missing, and a warning counts those.

example:
  privarena predict release=outputs/my/release input=new.csv keep=id out=outputs/new"""

_REPORT = """\
keys:
  limits    max_epsilon=E  max_success=S (from 0, chance, to 1, certainty) name the best defense within them
  choice    by=roc_auc | balanced_accuracy | accuracy | r2 (by default, the one that suits the task)
  gate      gate=any exits with 1 unless a useful defense is within the limits;
            gate=all, unless every one is
  own data  assume_public=true accepts an ε that rests on ranges or classes that were read off the data

example:
  privarena report outputs/sweep max_epsilon=3 max_success=0.1 gate=any"""


_KEPT = {
    "run": " Finished runs are kept, and the same command does the rest.",
    "synthesize": " If the generator was saved, the same command finishes from it.",
    "anonymize": " The model's answers are kept, and the same command does the rest.",
}


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 0, 1 if a run, a check, a text or a gate fails, or 2 for bad input."""
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    if any(word.startswith("-") for word in rest):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    try:
        if arguments.command == "run":
            from privarena.commands import run

            return run.run(arguments.settings + rest, arguments.multirun, arguments.config_dir, arguments.cfg)
        if arguments.command == "account":
            from privarena.commands import account

            return account.run(arguments.settings + rest)
        if arguments.command == "synthesize":
            from privarena.commands import synthesize

            return synthesize.run(arguments.settings + rest)
        if arguments.command == "anonymize":
            from privarena.commands import anonymize

            return anonymize.run(arguments.settings + rest)
        if arguments.command == "audit":
            from privarena.commands import audit

            return audit.run(arguments.settings + rest)
        if arguments.command == "predict":
            from privarena.commands import predict

            return predict.run(arguments.settings + rest)
        from privarena.commands import report

        return report.run(arguments.folder, arguments.settings + rest)
    except (UsageError, PrivacyError, OSError) as error:
        print(f"privarena: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("privarena: interrupted." + _KEPT.get(arguments.command, ""), file=sys.stderr)
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="privarena", description="Train with differential privacy, attack what you trained, and report both."
    )
    parser.add_argument("--version", action="version", version=version("privarena"))
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, summary: str, description: str, epilog: str) -> argparse.ArgumentParser:
        formatter = argparse.RawDescriptionHelpFormatter
        return commands.add_parser(
            name, help=summary, description=description, epilog=epilog, formatter_class=formatter
        )

    run = add(
        "run",
        "pair defenses with attacks",
        "Pair a defense with an attack. With -m, sweep over every combination of the listed values.",
        _choices(),
    )
    run.add_argument("-m", "--multirun", action="store_true", help="sweep, as in epsilon=1,3,8")
    run.add_argument("-cd", "--config-dir", type=Path, metavar="DIR", help="a folder of your own config groups")
    run.add_argument("-c", "--cfg", action="store_true", help="print the settings, and run nothing")
    add(
        "audit",
        "attack a model or a synthetic table that was made elsewhere",
        "Measure what it leaks of its training data, and write report.html, result.json and exposed.csv.",
        _AUDIT,
    )
    add(
        "predict",
        "use a released model on new rows",
        "Write predictions.csv, with the prediction and each class's probability for every row.",
        _PREDICT,
    )
    add(
        "account",
        "plan a guarantee, or report on and check one, without training",
        "Give two of the noise, the length and a target, and get the third, with a full privacy report.",
        _ACCOUNT,
    )
    add(
        "synthesize",
        "make private and fair synthetic records from a table or images",
        "Train PFGuard on your data, and write synthetic records, the generator and a privacy report.",
        _SYNTHESIZE,
    )
    add(
        "anonymize",
        "edit your own texts so that a language model infers less about you",
        "Write the edited texts, and a page with what was inferred and what still leaks.",
        _ANONYMIZE,
    )
    add(
        "report",
        "rebuild the report of stored results, and pick the best within a limit",
        "Write results.csv and report.html for all the runs in a folder.",
        _REPORT,
    ).add_argument("folder", type=Path, metavar="DIR")
    for command in commands.choices.values():
        command.add_argument("settings", nargs="*", metavar="KEY=VALUE", default=[])
    return parser


def _choices() -> str:
    lines = ["choices:"]
    for group in ("data", "model", "defense", "attack", "experiment"):
        names = [file.name for file in files("privarena.conf").joinpath(group).iterdir()]
        lines.append(f"  {group}={' | '.join(sorted(name[:-5] for name in names if name.endswith('.yaml')))}")
    lines += [
        "  epsilon=3 delta=1e-5 seed=0 epochs=N batch_size=N data.root=DIR out=DIR",
        "  hydra/launcher=joblib | ray | submitit_local | submitit_slurm  hydra/sweeper=optuna",
        "  data=table data.file=FILE data.label=COLUMN data.drop=[A,B] data.schema=FILE.yaml (see synthesize --help)",
        "  data.task=regression data.group=COLUMN data.classes=[A,B] defense.class_weight=balanced",
        "  data=network data.task=nodes data.nodes=FILE data.edges=FILE classifies the nodes of one graph",
        "  about.dataset=TEXT about.owner=TEXT about.purpose=TEXT about.date=TEXT (for the privacy report)",
        "\nexample:\n  privarena run -m defense=none,disk epsilon=1,8 out=outputs/first",
        "  privarena run -m data=table data.file=my.csv data.label=churn defense=none,disk attack=rmia out=outputs/my",
    ]
    return "\n".join(lines)
