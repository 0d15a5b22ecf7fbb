"""Using a release: its folder describes its own network and encoding, and nothing in it is run."""

import json
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, load_model
from torch import nn

from generative.columns import column
from privacy import PrivacyError, Report
from privacy.files import read_json, sha256
from privacy.graphs.classifier import CLASSIFIER, NodeClassifier
from privarena import models, results
from privarena.data import nodes
from privarena.data.features import Encoding
from privarena.data.tables import folded, table_of
from privarena.errors import UsageError, suggestion
from privarena.tasks.classification import DESCRIPTION, ENCODING, WEIGHTS
from privarena.tasks.utility.calibration import Decision

_NETWORKS: dict[str, Any] = {"mlp": models.mlp, "cnn": models.cnn, "resnet": models.resnet}
_MOST_LAYERS, _BATCH = 200, 1024


class Model:
    """A released model, from `privarena.load`.

    Attributes:
        columns: those that a table's rows need. It is empty for a model of arrays.
        classes: their names, or none in a regression.
        network: the torch module, which takes encoded rows.
    """

    def __init__(self, folder: Path, network: nn.Module | None) -> None:
        self._folder, described = folder, _description(folder / WEIGHTS)
        stored = (
            results.read_versioned(folder / ENCODING, 1)
            if (folder / ENCODING).exists()
            else described.get("encoding", {})
        )
        self._encoding = Encoding(stored) if "columns" in stored else None
        self._shape, outputs = tuple(described["shape"]), described["outputs"]
        self._target, self.network = described.get("target", {}), _network(folder, described, network)
        self._decision = None if self._target else Decision(**described["decision"])
        self.columns = [one.name for one in self._encoding.inputs] if self._encoding else []
        names = self._encoding.label.labels()[:-1] if self._encoding else stored.get("classes") or range(outputs)
        self.classes = [] if self._target else [*map(str, names)]

    @property
    def report(self) -> Report | None:
        """Its privacy report, or None if it has no guarantee."""
        return Report.recomputed(read_json(path)) if (path := self._folder / "privacy.json").exists() else None

    def predict(self, rows: Any) -> pd.DataFrame:
        """`prediction`, and `p_CLASS` for each class, for a DataFrame of raw rows or for an array of records.

        Columns are matched in any order and letter case, and others are ignored. A value that the release doesn't know
        counts as missing, and a number outside its bounds as the nearer one; a warning counts both.
        """
        stored, expand = self._records(rows)
        with torch.no_grad():
            outputs = torch.cat([self.network(expand(part)) for part in stored.split(_BATCH)]).double().numpy()
        index = rows.index if isinstance(rows, pd.DataFrame) else None
        if self._decision is None:
            return pd.DataFrame({"prediction": outputs[:, 0] * self._target["scale"] + self._target["centre"]}, index)
        chances = self._decision.probabilities(outputs)
        return self._frame(chances, self._decision.predictions(chances), index)

    def _frame(self, chances: np.ndarray, guesses: np.ndarray, index: pd.Index | None) -> pd.DataFrame:
        columns = {f"p_{name}": chances[:, place] for place, name in enumerate(self.classes)}
        return pd.DataFrame({"prediction": _typed(self.classes)[guesses], **columns}, index)

    def _table(self, rows: Any) -> pd.DataFrame:
        if not isinstance(rows, pd.DataFrame):
            raise UsageError(f"The model takes a pandas DataFrame with the columns {', '.join(self.columns)}.")
        return pd.DataFrame({name: _column(rows, name) for name in self.columns})

    def _records(self, rows: Any) -> tuple[torch.Tensor, Any]:
        if self._encoding is None:
            if (self._folder / "privacy.json").exists() and isinstance(rows, pd.DataFrame):
                raise UsageError(f"{self._folder} has no encoding for a table's rows. {_NO_ENCODING}")
            given = torch.from_numpy(np.array(rows))
            given = given / 255 if given.dtype == torch.uint8 and given.ndim > 2 else given.float()
            if given.ndim == 4 and given.shape[1:] != self._shape:  # channels last
                given = given.permute(0, 3, 1, 2)
            if tuple(given.shape[1:]) not in (self._shape, self._shape[1:] if self._shape[0] == 1 else None):
                raise UsageError(f"The model takes records of shape {list(self._shape)}; got {list(given.shape[1:])}.")
            if not given.isfinite().all():
                raise UsageError("Some features are NaN or infinite. Fill them as you did for training.")
            return given.reshape(-1, *self._shape), lambda part: part
        table = self._table(rows)
        for note in self._encoding.strays(table):
            warnings.warn(note, stacklevel=3)
        return self._encoding.compact(table), self._encoding.expand

    def __repr__(self) -> str:
        return f"Model({self._folder})"


class _OfNodes(Model):
    """It classifies rows by their features alone, since new nodes have no noisy sums. It has no `network`."""

    def __init__(self, folder: Path) -> None:
        if not (folder / ENCODING).exists():
            raise UsageError(f"{folder} was trained on no files, so it reads no rows. Use NodeClassifier.load.")
        stored = results.read_versioned(folder / ENCODING, 1)
        self._folder, self._classifier, self._words = folder, NodeClassifier.load(folder), stored["words"]
        self._readers = [column(name, spec) for name, spec in stored["columns"].items()]
        self.columns, self.classes = [*stored["columns"], *self._words], stored["classes"]

    def predict(self, rows: Any) -> pd.DataFrame:
        table, notes = table_of(self._table(rows), "The input"), list[str]()
        if len(self._classifier.layers) > 1:
            notes.append(
                "These predictions use the features alone, so expect the accuracy with no edges. Those with edges, for "
                "the graph's own nodes, are in the run's predictions.csv."
            )
        chances = np.empty((0, len(self.classes)))
        if len(rows):
            x = nodes.encoded(table, [*range(len(rows))], self._readers, self._words, notes)
            chances = self._classifier.predict(x, use_edges=False).numpy()
        for note in notes:
            warnings.warn(note, stacklevel=2)
        return self._frame(chances, chances.argmax(1), rows.index)


_NO_ENCODING = "If it was trained on a table, its schema was read off the data and kept out. Train with data.schema."


def load(release: str | os.PathLike[str], network: nn.Module | None = None) -> Model:
    """The model in a release folder, or in the folder of a run. Its files are checked against its privacy report.

    >>> privarena.load("outputs/my/release").predict(pandas.read_csv("new.csv"))

    Args:
        network: for a model of your own, a module to load the weights into. The shipped ones are built from the folder.
    """
    folder = _release_in(Path(release).expanduser())
    try:
        listed = read_json(folder / "privacy.json").get("files", {}) if (folder / "privacy.json").exists() else {}
        for name in (name for name in (WEIGHTS, CLASSIFIER, ENCODING) if listed):
            if listed.get(name) != (sha256(folder / name) if (folder / name).exists() else None):
                raise UsageError(
                    f"{folder / name} isn't the file that its privacy report is about. Restore it from a copy."
                )
        return _OfNodes(folder) if (folder / CLASSIFIER).exists() else Model(folder, network)
    except UsageError:
        raise
    except (AttributeError, LookupError, PrivacyError, RuntimeError, SafetensorError, TypeError, ValueError) as error:
        raise UsageError(f"The release in {folder} can't be loaded: {' '.join(str(error).split())[:300]}") from error


def _release_in(folder: Path) -> Path:
    """A run with no guarantee publishes nothing, and its model is in the store."""
    if (folder / results.FILE).exists() and not (folder / "release").exists():
        result, out = results.read(folder / results.FILE), folder.parents[1] if folder.parent.name == "runs" else folder
        if result.privacy or not result.release:
            raise UsageError(f"The run in {folder} published no release: it failed, or an audit refuted its claim.")
        folder = out / "store" / result.release / "files"
    folder = folder / "release" if (folder / "release").is_dir() else folder
    if not any((folder / name).exists() for name in (WEIGHTS, CLASSIFIER)):
        hint = " In a sweep, give runs/ID/release; `privarena report` names the best." * (folder / "runs").is_dir()
        if (folder / "predictions.csv").exists():
            hint += " A graph network with no defense needs the edges. Its predictions.csv is there."
        raise UsageError(f"{folder} holds no released model.{hint}")
    return folder


def _description(path: Path) -> dict[str, Any]:
    with safe_open(path, "pt") as file:
        stored = (file.metadata() or {}).get(DESCRIPTION)
    if stored is None:
        raise UsageError(
            f"{path} doesn't describe its network, as classifiers and regressions have since version 0.3. Load it into "
            "your own module with safetensors.torch.load_model."
        )
    if (found := json.loads(stored))["format"] != 1:
        raise UsageError(f"{path} has format {found['format']!r}; this version of Privarena reads format 1.")
    return found


def _network(folder: Path, described: dict[str, Any], given: nn.Module | None) -> nn.Module:
    """It is built with no memory, so that a description can ask for no more than the weights' file holds."""
    if given is None:
        if (named := described["network"] or {}).get("name") not in _NETWORKS:
            raise UsageError(
                f"The network in {folder} isn't one of {', '.join(_NETWORKS)}, and a release runs no code. Build it "
                "yourself, and give it in Python: privarena.load(release, network=module)."
            )
        arguments = named["arguments"]
        if len(arguments.get("hidden", ())) + 3 * arguments.get("blocks", 0) > _MOST_LAYERS:
            raise UsageError(f"The network in {folder} is past the limit of {_MOST_LAYERS} layers.")
        arguments = {key: one for key, one in arguments.items() if key not in ("gains", "edges")}  # initial weights
        with torch.device("meta"):
            built = _NETWORKS[named["name"]](
                **{"shape": tuple(described["shape"]), "classes": described["outputs"]} | arguments
            )
        built.load_state_dict(load_file(folder / WEIGHTS), assign=True)
        return built.eval()
    load_model(given, folder / WEIGHTS)
    return given.eval()


def _column(rows: pd.DataFrame, name: str) -> pd.Series:
    places = [place for place, own in enumerate(rows.columns) if folded(str(own)) == folded(name)]
    if len(places) != 1:
        hint = suggestion(name, map(str, rows.columns)) + " If it is unknown, add it with empty cells."
        raise UsageError(
            f"The model needs one column called {name}, and the rows have {len(places)}.{hint * (not places)}"
        )
    return rows.iloc[:, places[0]].reset_index(drop=True)


def _typed(classes: Sequence[str]) -> np.ndarray:
    """Whole numbers as such, so that predictions compare with labels that pandas has read."""
    is_whole = all(name.removeprefix("-").isdecimal() and str(int(name)) == name for name in classes)
    return np.array([*map(int, classes)]) if is_whole else np.array(classes, object)
