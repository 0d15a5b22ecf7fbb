"""`privarena.audit`: attacking a model or a table that was made elsewhere. An audit proves no ε."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from privacy.errors import PrivacyError
from privarena.auditing import findings
from privarena.errors import UsageError
from privarena.results import Result

_MODES = {
    "predictions": ("predictions", "label", "member"),
    "synthetic": ("synthetic", "real", "holdout"),
    "model": ("model", "members", "non_members"),
}
_TAKEN = {
    "predictions": ("group", "id", "drop", "sensitive", "references"),
    "synthetic": ("label", "group", "id", "drop", "sensitive"),
    "classifier": ("label", "group", "id", "drop", "sensitive", "references", "train", "tokenizer", "task"),
    "language model": ("base", "tokenizer", "text", "length", "device"),
}


def audit(
    *,
    predictions: Any = None,
    model: Any = None,
    synthetic: Any = None,
    members: Any = None,
    non_members: Any = None,
    real: Any = None,
    holdout: Any = None,
    label: str | None = None,
    member: str | None = None,
    group: str | None = None,
    id: str | None = None,
    drop: str | Sequence[str] | None = None,
    sensitive: str | None = None,
    references: Any = None,
    train: Callable[[Any, Any], Any] | None = None,
    task: str | None = None,
    base: Any = None,
    tokenizer: Any = None,
    text: str | None = None,
    length: int | None = None,
    device: str | None = None,
    file_encoding: str | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Result:
    """Give `predictions`, a `model`, or a `synthetic` table. A table is a DataFrame or a file.

    >>> result = privarena.audit(model=forest, members=(x_train, y_train), non_members=(x_test, y_test))
    >>> result.attack["verdict"], result.attack["auc"]

    Args:
        predictions: a table with `p_CLASS` or `logit_CLASS` columns, or `prediction` for a regression; with the true
            `label`; and with a column `member` that marks the training rows. Its other columns are features.
        model: a torch, scikit-learn, XGBoost or Hugging Face model, or a function of the inputs. For a causal language
            model, it may be its folder or that of a LoRA adapter.
        synthetic: a table that was made from the rows of `real`, and not from those of `holdout`.
        members: what `model` was trained on: (inputs, labels), or a DataFrame with a `label`. For a language model,
            texts or their file.
        non_members: the same of records from the same population that played no part in training or early stopping.
        group: a column to split the results by.
        id: a column that names each row's person. It is no feature, and a person's rows are scored together.
        drop: columns that are no features.
        sensitive: a column for attribute inference.
        references: for RMIA and LiRA, the outputs of other models on the same rows, each as a table like `predictions`
            whose `member` column says what that model was trained on. With `train`, their number: 8 by default.
        train: `train(inputs, labels)` gives a new model, trained as `model` was.
        task: "classification" or "regression", where the labels leave it open.
        base: the language model that `model` was fine-tuned from, or its name. Without it, three attacks are left out.
        tokenizer: for texts, where it isn't in the model's folder.
        text: the column of the texts, in a table. By default it is "text".
        length: the most tokens of a text that are read: 256 by default.
        file_encoding: of the files that are read, where it isn't UTF-8.
        out: a folder for result.json, report.html and exposed.csv, which are all confidential.
    """
    given = {key: value for key, value in locals().items() if value is not None}
    started, folder = time.perf_counter(), Path(given.pop("out")).expanduser() if out is not None else None
    if len(modes := [key for key in _MODES if key in given]) != 1:
        raise UsageError("Give one of predictions=, model= and synthetic=.")
    if absent := [key for key in _MODES[modes[0]] if key not in given]:
        raise UsageError(f"{modes[0]}= needs {' and '.join(f'{key}=' for key in absent)} too.")
    kind = modes[0] if modes[0] != "model" else "language model" if _is_language_model(model, base) else "classifier"
    if unknown := given.keys() - {*_MODES[modes[0]], *_TAKEN[kind], "file_encoding"}:
        raise UsageError(f"{min(unknown)}= isn't for an audit of {findings.SUBJECTS[kind]}.")
    if kind == "classifier":  # which reads no file
        given.pop("file_encoding", None)
    if folder:
        findings.require_room(folder)
    try:
        found = _auditor(kind)(**given)
    except PrivacyError as error:
        raise UsageError(str(error)) from error
    result = findings.result_of(found, kind, given[modes[0]], time.perf_counter() - started)
    if folder:
        source = next(given[key] for key in ("predictions", "real", "members") if key in given)
        findings.write(folder, result, found, is_from_file=isinstance(source, str | os.PathLike))
    return result


def _is_language_model(model: Any, base: Any) -> bool:
    return base is not None or isinstance(model, str | os.PathLike) or getattr(model, "can_generate", bool)()


def _auditor(kind: str) -> Callable[..., findings.Findings]:
    from privarena.auditing import language, models, predictions, synthetic

    modules = {"predictions": predictions, "classifier": models, "language model": language, "synthetic": synthetic}
    return modules[kind].audited
