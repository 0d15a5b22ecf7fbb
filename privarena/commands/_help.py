"""What `--help` says of each command. One layout serves them all, at the terminal's width."""

import shutil
import textwrap
from dataclasses import dataclass
from importlib.resources import files

_LABELS = 14  # columns before a row's keys
_GROUPS = ("data", "model", "defense", "attack", "experiment")
_GRAMMAR = (
    "Write each key as KEY=VALUE, with no dashes and in any order. Put quotes around a value that has spaces. A list "
    "is [A,B], or A,B outside a sweep. out=DIR is a folder, which is made if it isn't there."
)


@dataclass(frozen=True)
class Help:
    """A row of `keys` is a label and its lines. A command exits with status 1 if `failure`, where it has one."""

    summary: str
    description: str
    keys: dict[str, list[str]]
    notes: str
    examples: list[str]
    failure: str = ""
    usage: str = "KEY=VALUE ..."

    def epilog(self) -> str:
        rows = [
            wrapped(line, f"  {'' if place else label}".ljust(_LABELS), " " * (_LABELS + 2))
            for label, lines in self.keys.items()
            for place, line in enumerate(lines)
        ]
        statuses = ["0 if it is done", *[f"1 if {self.failure}"] * bool(self.failure), "2 for bad input"]
        sections = {
            "keys": rows,
            "notes": [wrapped(note, "  ", "  ") for note in (self.notes, _GRAMMAR)],
            "exit status": [wrapped("; ".join(statuses) + ".", "  ", "  ")],
            "examples": [f"  privarena {example}" for example in self.examples],  # whole, so that they can be pasted
        }
        return "\n\n".join("\n".join([f"{title}:", *lines]) for title, lines in sections.items())


def wrapped(text: str, first: str = "", others: str = "") -> str:
    width = min(max(shutil.get_terminal_size().columns - 2, 50), 118)
    return textwrap.fill(
        text, width, initial_indent=first, subsequent_indent=others, break_long_words=False, break_on_hyphens=False
    )


def _choices(group: str) -> str:
    names = [file.name for file in files("privarena.conf").joinpath(group).iterdir()]
    return f"{group}={' | '.join(sorted(name[:-5] for name in names if name.endswith('.yaml')))}"


COMMANDS = {
    "run": Help(
        "train with a defense, and attack the result",
        "Pair a defense with an attack, and write result.json. With -m, sweep over every combination of the listed "
        "values, and write report.html and results.csv too.",
        {
            "needed": ["None. By default, data=digits defense=disk attack=loss."],
            "your table": [
                "data=table  data.file=FILE  data.label=COLUMN",
                "data.drop=[A,B] (columns to leave out, such as an id)  data.group=COLUMN",
                "data.task=regression  data.classes=[A,B]  defense.class_weight=balanced",
                "data.schema=FILE.yaml (see synthesize --help)",
            ],
            "your graph": ["data=network  data.task=nodes  data.nodes=FILE  data.edges=FILE"],
            "privacy": ["epsilon=3  delta=1e-5  ledger=FILE  budget=E"],
            "training": ["epochs=N  batch_size=N  seed=0  device=cpu  data.root=DIR"],
            "choices": [*map(_choices, _GROUPS)],
            "workers": ["hydra/launcher=joblib | ray | submitit_local | submitit_slurm", "hydra/sweeper=optuna"],
            "output": [
                "out=DIR (by default, outputs/ and the time)",
                "about.dataset=TEXT  about.owner=TEXT  about.purpose=TEXT  about.date=TEXT (for the privacy report)",
            ],
        },
        "defense=none is ordinary training, dp_sgd is differentially private training, and disk adds a denoiser to "
        "that. attack=loss guesses who was in the training data, and rmia and lira do so better and more slowly. "
        "--cfg lists every key.",
        [
            "run -m defense=none,disk epsilon=1,8 out=outputs/first",
            "run -m data=table data.file=my.csv data.label=churn defense=none,disk attack=rmia out=outputs/my",
        ],
        "a job fails, or an audit refutes a guarantee",
        "[-m] [-c] [-cd DIR] [KEY=VALUE ...]",
    ),
    "report": Help(
        "rebuild the report of stored results, and pick the best within a limit",
        "Write report.html and results.csv for all the runs in a folder, and name the best defense.",
        {
            "needed": ["DIR, or out=DIR (the folder that `privarena run` wrote to)"],
            "limits": [
                "max_epsilon=E  max_success=S (an attack's, from 0 at chance to 1 at certainty)",
                "assume_public=true (accepts an ε that rests on ranges or classes that were read off the data)",
            ],
            "choice": ["by=roc_auc | balanced_accuracy | accuracy | r2 (by default, the one that suits the task)"],
            "gate": ["gate=any (a useful defense must be within the limits)", "gate=all (every defense must be)"],
        },
        "What wasn't measured never passes a gate. The report is confidential, as attack scores carry no noise.",
        ["report outputs/my max_epsilon=3", "report outputs/my max_epsilon=3 max_success=0.1 gate=any"],
        "a gate fails",
        "DIR [KEY=VALUE ...]",
    ),
    "predict": Help(
        "use a released model on new rows",
        "Write predictions.csv, with the prediction and each class's probability for every row.",
        {
            "needed": ["release=DIR (a run's release folder)", "input=FILE (a table, or an .npz of arrays)  out=DIR"],
            "tables": ["keep=ID,NAME (copies these columns into the result)  file_encoding=cp1252"],
        },
        "A missing column is an error. A value that the release doesn't know counts as missing, and a warning counts "
        "those.",
        ["predict release=outputs/my/runs/ID/release input=new.csv keep=id out=outputs/new"],
    ),
    "audit": Help(
        "attack a model or a synthetic table that was made elsewhere",
        "Measure what a model or a synthetic table leaks of its training data, and write report.html, result.json and "
        "exposed.csv.",
        {
            "needed": ["out=DIR, and the first line of one of the next three rows"],
            "any model": [
                "predictions=FILE  label=COLUMN  member=COLUMN (true for the training rows)",
                "references=FILE,FILE (other models' predictions)",
            ],
            "language": [
                "model=DIR  members=FILE  non_members=FILE",
                "base=NAME (the model before fine-tuning)  text=COLUMN  length=256  device=cpu",
            ],
            "synthetic": ["synthetic=FILE  real=FILE  holdout=FILE", "label=COLUMN"],
            "tables": ["group=COLUMN  id=COLUMN  drop=A,B  sensitive=COLUMN (to guess)  file_encoding=cp1252"],
            "gate": [
                'gate=any (the verdict must be "near chance")',
                "max_success=S (instead, the attack's success must be S at most, from 0 at chance to 1 at certainty)",
            ],
        },
        "A predictions file has p_CLASS or logit_CLASS columns, or prediction for a regression. Its other columns are "
        "features. Non-members must come from the same population, and have played no part in training. An audit gives "
        "no guarantee.",
        [
            "audit predictions=scores.csv label=churn member=in_training group=sex out=outputs/model",
            "audit model=my-adapter base=distilbert/distilgpt2 members=train.txt non_members=test.txt out=outputs/lm",
            "audit synthetic=made.csv real=train.csv holdout=test.csv out=outputs/table",
        ],
        "a gate fails",
    ),
    "account": Help(
        "plan a guarantee, or report on and check one, without training",
        "Give two of the noise, the length and a target, and get the third, with a full privacy report.",
        {
            "needed": ["The batches, and two of the length, the noise and a target; or else one of the files."],
            "batches": [
                "sample_rate=Q, or dataset_size=N  batch_size=B",
                "sampling=poisson | shuffle | full  drop_last=true | false",
            ],
            "length": ["steps=T, or epochs=E"],
            "noise": ["noise_multiplier=S, or schedule=S1:T1,S2:T2 (each σ with its steps)"],
            "target": ["epsilon=E, target_advantage=A, or target_tpr=T  fpr=F"],
            "privacy": ["delta=1e-5  neighbours=add_remove | replace_one  group_size=K  accountant=pld | rdp"],
            "tuning": ["tuning_runs=MEAN  tuning_distribution=logarithmic | geometric | poisson"],
            "files": [
                "report=FILE.json (checks a report, or that of a release's folder)",
                "ledger=FILE, or opacus=FILE (reports on what ran)",
            ],
            "output": ["out=DIR (saves privacy.html, privacy.md and privacy.json)"],
        },
        "target_epsilon and target_delta, as Python calls them, stand for epsilon and delta in every command.",
        [
            "account sample_rate=0.01 noise_multiplier=1 steps=1000 delta=1e-5",
            "account dataset_size=60000 batch_size=256 epochs=20 epsilon=3 out=outputs/plan",
            "account report=outputs/plan/privacy.json",
        ],
        "a report or a file differs from what it should be",
    ),
    "synthesize": Help(
        "make private and fair synthetic records from a table or images",
        "Train PFGuard, a private generator, on your data, and write synthetic records, the generator and a privacy "
        "report.",
        {
            "needed": ["input=FILE or DIR  epsilon=E  out=DIR"],
            "tables": [
                "label=COLUMN  group=COLUMN  drop=A,B  file_encoding=cp1252",
                "id=COLUMN (protects each person, not each row)",
                "schema=FILE.yaml (what is public of the columns; the rest is learned within ε)",
                "keep=all (also the columns that the schema doesn't list)",
                'rules="admitted < discharged; total = casual + registered; band follows age"',
            ],
            "images": [
                "classes=A,B,C or a count",
                "groups=A,B  pixels=LOW,HIGH (for arrays)",
                "size=28x28 or 32x32x3 (for folders; the first, in grey, is the default)",
            ],
            "fairness": [
                "fairness=balance | decouple | none",
                "reference=FILE or DIR (public and even, if the groups are unknown)",
            ],
            "method": ["form=record | statistic | neural  teachers=K  components=M  steps=T  seed=0"],
            "privacy": ["delta=1e-5  ledger=FILE  budget=E  secure_mode=true  insecure_noise_seed=N"],
            "output": ["rows=10000  confidential=DIR (for a table's fidelity page; by default OUT-confidential)"],
            "more rows": [
                "generator=DIR (in place of input and epsilon: draws more records, at no cost in ε)",
                "given.COLUMN=VALUE (fixes a value in a table's rows)",
            ],
        },
        "A table is CSV, Parquet or Excel. Images are an .npz or .npy file, or a folder for each class. Column names "
        "and all settings must be public. A schema lists the columns to keep: columns: {age: {min: 17, max: 90}, sex: "
        "{values: [F, M]}}",
        [
            "synthesize input=people.csv label=income group=sex epsilon=1 out=outputs/people",
            "synthesize generator=outputs/people rows=500 given.sex=F out=outputs/women",
            "synthesize input=photos classes=cat,dog size=32x32x3 epsilon=8 out=outputs/photos",
        ],
    ),
    "anonymize": Help(
        "edit your own texts so that a language model infers less about you",
        "Write the edited texts, and report.html with what was inferred and what still leaks.",
        {
            "needed": ["input=FILE (.txt, .jsonl or a table)  out=DIR"],
            "fields": [
                "text=text  author=author  file_encoding=cp1252 (UTF-8 by default)",
                "together=true | false (all texts are one author's, or each stands alone)",
            ],
            "to hide": [
                "attributes=A,B (of age, sex, location, birthplace, education, occupation, income and relationship)",
                "attributes=all, or attributes=FILE.yaml (your own)",
            ],
            "method": ["defense=adversarial | rewrite | presidio | mask  rounds=3  least_rouge=0.5  pipeline=SPACY"],
            "masking": ["mask=true (names, addresses and numbers, before any defense)  name_model=NAME | none"],
            "model": [
                "model=NAME  device=cpu  context=2048 (8192 with a url or writes=true)",
                "writes=true (a local model of 8B or more, which can rewrite)",
            ],
            "server": [
                "url=URL  allow_remote=true  key_variable=NAME",
                "concurrency=4  timeout=300  retries=2  token_budget=N  thinking_tokens=4096",
            ],
            "check": ["final_model=NAME  final_url=URL  final_key_variable=NAME  fail_on_leak=true"],
        },
        "Masking downloads a model of 0.4 GB once. With no url, every defense but mask also runs one of 3.4 GB on this "
        "machine. Read the output before you publish it.",
        [
            "anonymize input=posts.jsonl defense=mask out=outputs/masked",
            "anonymize input=posts.jsonl attributes=location,occupation out=outputs/posts",
            "anonymize input=diary.txt url=http://localhost:11434/v1 model=llama3.1:8b out=outputs/diary",
        ],
        "a text is withheld, or with fail_on_leak=true if one is found to leak",
    ),
}
