"""Auditing a classifier or a regression that can be called."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.decomposition import TruncatedSVD

from attacks.membership import reference_splits
from attacks.membership.outputs import LEAST_LOGIT, as_array, as_logits, class_names, class_numbers, widened
from generative.columns import spelling
from privacy.errors import require_choice, require_count
from privacy.sequences import evaluating
from privarena.auditing import columns
from privarena.auditing.findings import Findings
from privarena.auditing.predictions import Outputs, attacked, candidates_of
from privarena.errors import UsageError, suggestion

_BATCH, _MOST_FEATURES = 256, 64


def audited(
    model: Any,
    members: Any,
    non_members: Any,
    label: str | None = None,
    group: Any = None,
    id: str | None = None,
    drop: str | Sequence[str] | None = None,
    sensitive: Any = None,
    references: Any = None,
    train: Callable[[Any, Any], Any] | None = None,
    tokenizer: Any = None,
    task: str | None = None,
) -> Findings:
    require_choice("task", task or "classification", ["classification", "regression"])
    sides = [_pair(one, name, label) for name, one in (("members", members), ("non_members", non_members))]
    whole, labels = _joined(*(inputs for inputs, _ in sides)), np.concatenate([own for _, own in sides])
    is_member, places = (
        np.arange(len(labels)) < len(sides[0][1]),
        np.concatenate([np.arange(len(own)) for _, own in sides]),
    )
    roles = {role: _column(whole, name) for role, name in (("group", group), ("id", id)) if name is not None}
    inputs, dropped = whole, [_column(whole, name).name for name in (*columns.listed(drop), *[id] * (id is not None))]
    if isinstance(whole, pd.DataFrame):
        names = list(getattr(model, "feature_names_in_", ()))
        inputs = whole[names] if names and set(names) <= set(whole) else whole.drop(columns=dropped)
    first = _called(model, inputs, tokenizer)
    outputs = _first_outputs(model, first, labels, task)

    def read(one: Any, found: Any, seen: np.ndarray | None = None) -> np.ndarray:
        if not outputs.classes:
            return _predictions(found)
        if (own := _classes_of(one, found)) and set(own) <= set(map(spelling, outputs.classes)):
            logits = np.full(outputs.values.shape, LEAST_LOGIT)
            places = [[*map(spelling, outputs.classes)].index(name) for name in own]
            logits[:, places] = as_logits(found)[:, -len(places) :]
            return logits
        return widened(
            as_logits(found), np.unique(outputs.labels[slice(None) if seen is None else seen]), len(outputs.classes)
        )

    if train is not None:
        if (count := require_count("references", 8 if references is None else references, least=2)) % 2:
            raise UsageError("references must be even, as they come in pairs.")
        for inside in reference_splits(len(labels), count):
            own = train(
                _rows(inputs, inside), torch.as_tensor(labels[inside]) if torch.is_tensor(inputs) else labels[inside]
            )
            outputs.references.append(read(own, _called(own, inputs, tokenizer), inside))
            outputs.inside.append(inside)
    elif references is not None:
        if not isinstance(references, list | tuple) or not all(
            isinstance(one, tuple) and len(one) == 2 for one in references
        ):
            raise UsageError(
                "With a model, give train=, or references as a list of (outputs, was_trained_on) for each."
            )
        for found, inside in references:
            if not len(found) == len(inside) == len(labels):
                raise UsageError("Each reference needs outputs and a mark for every member and then every non-member.")
            outputs.references.append(read(None, found, np.asarray(inside, bool)))
            outputs.inside.append(np.asarray(inside, bool))

    def ask(value: Any) -> np.ndarray:
        if isinstance(inputs, pd.DataFrame):
            name = _column(inputs, sensitive).name
            changed = inputs.copy()
            changed[name] = pd.Series(value, inputs.index).astype(inputs[name].dtype)
        else:
            changed = inputs.clone() if torch.is_tensor(inputs) else inputs.copy()
            changed[:, sensitive] = float(value) if torch.is_tensor(inputs) else value
        return read(model, _called(model, changed, tokenizer))

    secret = None if sensitive is None else (str(sensitive), _column(inputs, sensitive))
    features, notes = _features(inputs, dropped), []
    if (
        outputs.classes
        and labels.dtype.kind not in "biuf"
        and _classes_of(model, first) != [*map(spelling, outputs.classes)]
    ):
        notes.append(
            f"The model's outputs are taken to be for the classes {', '.join(outputs.classes[:10])}, in that order."
        )
    return attacked(candidates_of(is_member, features, places, outputs, roles), outputs, notes, secret, ask)


def _pair(given: Any, name: str, label: str | None) -> tuple[Any, np.ndarray]:
    if isinstance(given, str | os.PathLike):  # a column of another type could silently spoil the model's outputs
        raise UsageError(
            f"{name} is a file, and a model needs each column in the type that it was trained on. Read the file as you "
            "did for training, and give the DataFrame."
        )
    if isinstance(given, torch.utils.data.TensorDataset):
        given = given.tensors
    if isinstance(given, pd.DataFrame) and label is not None:
        own = _column(given, label)
        given = given.drop(columns=own.name), own
    if not (isinstance(given, tuple | list) and len(given) == 2):
        raise UsageError(f"{name} must be (inputs, labels), or a DataFrame with label=COLUMN.")
    inputs, labels = given[0], as_array(given[1]).reshape(-1)
    if len(labels) != (count := inputs.shape[0] if hasattr(inputs, "shape") else len(inputs)):
        raise UsageError(f"{name} has {count:,} records and {len(labels):,} labels.")
    if pd.isna(labels).any():
        raise UsageError(f"Some of the {name} have no label. Leave those out.")
    return inputs.tolist() if isinstance(inputs, pd.Series) else inputs, labels


def _joined(one: Any, other: Any) -> Any:
    if isinstance(one, pd.DataFrame) and isinstance(other, pd.DataFrame):
        if differing := set(one) ^ set(other):
            raise UsageError(
                f"members and non_members must have the same columns, and only one has {min(map(str, differing))}."
            )
        return pd.concat([one, other], ignore_index=True)
    if len(one if isinstance(one, list | tuple) else ()) and isinstance(one[0], str):
        return [*one, *other]
    one, other = (own if hasattr(own, "shape") else np.asarray(own) for own in (one, other))
    if one.shape[1:] != other.shape[1:]:
        raise UsageError(
            f"members and non_members must have the same columns; got {one.shape[1:]} and {other.shape[1:]}."
        )
    if sparse.issparse(one):
        return sparse.vstack([one, other], "csr")
    return torch.cat([one, other]) if torch.is_tensor(one) else np.concatenate([one, other])


def _rows(inputs: Any, chosen: np.ndarray) -> Any:
    return (
        [one for one, is_in in zip(inputs, chosen, strict=True) if is_in]
        if isinstance(inputs, list)
        else inputs[chosen]
    )


def _column(inputs: Any, name: Any) -> pd.Series:
    if isinstance(inputs, pd.DataFrame):
        if list(inputs).count(name) != 1:
            raise UsageError(f"The records need one column called {name}.{suggestion(str(name), map(str, inputs))}")
        return inputs[name]
    if not (isinstance(name, int) and getattr(inputs, "ndim", 0) == 2 and not sparse.issparse(inputs)):
        raise UsageError(f"To name the column {name}, give the records as DataFrames. In an array, give its number.")
    return pd.Series(as_array(inputs)[:, name], name=name)


def _called(model: Any, inputs: Any, tokenizer: Any) -> Any:
    """Its outputs, in the most exact form that it has."""
    if isinstance(model, torch.nn.Module):
        return _of_module(model, inputs, tokenizer)
    if hasattr(model, "tokenizer") and isinstance(getattr(model, "model", None), torch.nn.Module):  # a pipeline
        return _of_module(model.model, inputs, model.tokenizer)
    for name in ("predict_proba", "decision_function", "inplace_predict", "predict", "__call__"):
        if hasattr(model, name):
            return getattr(model, name)(inputs)
    raise UsageError(f"model must have predict_proba or predict, or be a function; got {type(model).__name__}.")


@torch.no_grad()
def _of_module(model: torch.nn.Module, inputs: Any, tokenizer: Any) -> np.ndarray:
    weight, found = next(model.parameters(), torch.zeros(())), []
    if isinstance(inputs, list) and tokenizer is None:
        raise UsageError("The records are texts, so the model's tokenizer is needed: tokenizer=...")
    inputs = inputs.to_numpy(float) if isinstance(inputs, pd.DataFrame) else inputs
    longest = min(getattr(getattr(model, "config", None), "max_position_embeddings", 512), 512)
    with evaluating(model):
        for start in range(0, len(inputs), size := 32 if isinstance(inputs, list) else _BATCH):
            if isinstance(part := inputs[start : start + size], list):
                outputs = model(
                    **tokenizer(part, padding=True, truncation=True, max_length=longest, return_tensors="pt").to(
                        weight.device
                    )
                )
            else:
                part = torch.as_tensor(part if torch.is_tensor(part) else np.array(part))
                outputs = model(part.to(weight) if part.is_floating_point() else part.to(weight.device))
            found.append(as_array(getattr(outputs, "logits", outputs)))
    return np.concatenate(found)


def _classes_of(model: Any, outputs: Any) -> list[str]:
    """The spellings of its columns' classes, if it states them."""
    return [spelling(str(one)) for one in getattr(model, "classes_", class_names(outputs))]


def _predictions(found: Any) -> np.ndarray:
    values = as_array(found)
    if values.dtype.kind not in "biuf" or values.size != len(values) or not np.isfinite(values).all():
        raise UsageError("A regression must give one finite number for each record.")
    return values.reshape(-1).astype(float)


def _first_outputs(model: Any, found: Any, labels: np.ndarray, task: str | None) -> Outputs:
    if isinstance(found, pd.DataFrame) and found.shape[1] > 1:
        found = found.drop(columns="prediction", errors="ignore")
    values, distinct = as_array(found), pd.unique(labels)
    if len(values) != len(labels):
        raise UsageError(f"The model gave {len(values):,} outputs for {len(labels):,} records.")
    is_single = values.size == len(values)
    if task == "regression" or (not task and is_single and len(distinct) > 2 and not hasattr(model, "classes_")):
        if labels.dtype.kind not in "biuf":
            raise UsageError(
                "The model gave one value for each record. A classifier must give probabilities or logits."
            )
        return Outputs(_predictions(values), labels.astype(float), [])
    try:
        logits, spelled = as_logits(found), {spelling(str(one)): str(one) for one in distinct}
        stated = getattr(
            getattr(getattr(model, "model", model), "config", None) or getattr(model, "config", None), "id2label", {}
        )
        for own in (_classes_of(model, found), [spelling(str(one)) for one in stated.values()]):
            if len(own) == logits.shape[1] and len(set(own) & set(spelled)) > len(spelled) / 2:
                own += [one for one in spelled if one not in own]  # classes that it never saw
                logits = np.pad(logits, ((0, 0), (0, len(own) - logits.shape[1])), constant_values=LEAST_LOGIT)
                numbers = pd.Series(labels).map({one: own.index(spelling(str(one))) for one in distinct}).to_numpy(int)
                return Outputs(logits, numbers, [spelled.get(one, one) for one in own])
        numbers = class_numbers(labels, found, logits.shape[1])
    except ValueError as error:
        raise UsageError(str(error)) from error
    names = dict(zip(numbers.tolist(), map(str, labels), strict=True))
    return Outputs(logits, numbers, [names.get(place, str(place)) for place in range(logits.shape[1])])


def _features(inputs: Any, dropped: list[Any]) -> Any:
    """What a record is, apart from any model."""
    if isinstance(inputs, pd.DataFrame):
        return inputs.drop(columns=dropped, errors="ignore").rename(columns=str)
    if isinstance(inputs, list):
        return columns.text_features(inputs)
    rows: Any = inputs if sparse.issparse(inputs) else as_array(inputs).reshape(len(inputs), -1)
    rows = np.delete(rows, dropped, 1) if dropped else rows
    if rows.dtype.kind not in "biuf":
        return pd.DataFrame(rows).rename(columns=str)
    if rows.shape[1] > 4 * _MOST_FEATURES:
        return TruncatedSVD(_MOST_FEATURES, random_state=0).fit_transform(
            rows if sparse.issparse(rows) else np.nan_to_num(rows)
        )
    return rows.toarray() if sparse.issparse(rows) else rows
