"""A fitted generator on disk: tensors in safetensors, the schema as JSON in its header, and the report beside it."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import nn

from generative.gaussians import Gaussians
from generative.neural import Default, Network
from generative.schema import ImageSchema, TableSchema
from generative.tables import stored
from generative.tables.sampling import RowGenerator
from privacy import PrivacyError, Report
from privacy.files import replacing

FORMAT, TABLE_FORMAT = 1, 2
FILE = "generator.safetensors"
Model = Gaussians | Network | RowGenerator


@dataclass(frozen=True)
class Fitted:
    """For images, the model's cell c is class c // `groups`, and group c % `groups`."""

    schema: ImageSchema | TableSchema
    model: Model
    groups: int
    report: Report


def write(folder: Path, fitted: Fitted) -> None:
    """The header holds the report too, so that a generator can't be paired with another's."""
    tensors, kind = dict(vars(fitted.model)), type(fitted.model).__name__.lower()
    if module := tensors.pop("module", None):
        tensors |= {f"module.{name}": value for name, value in module.state_dict().items()}
        kind = kind if isinstance(module, Default) else "own"
    header = {"format": FORMAT, "kind": kind, "groups": fitted.groups, "schema": fitted.schema.spec()}
    if isinstance(fitted.model, RowGenerator):
        tensors, layout = stored.parts_of(fitted.model)
        header |= {"format": TABLE_FORMAT, "kind": "table"} | layout
    metadata = {"privarena": json.dumps(header | {"report": fitted.report.to_dict()})}
    with replacing(folder / FILE) as file:
        file.write(safetensors.torch.save({name: one.contiguous().clone() for name, one in tensors.items()}, metadata))
    for name in ("privacy.json", "privacy.html"):
        fitted.report.save(folder / name)


def read(folder: Path, module: nn.Module | None) -> Fitted:
    if not (path := folder / FILE).is_file():
        raise PrivacyError(f"There is no {FILE} in {folder}.")
    try:
        with safe_open(path, "pt") as file:
            header = json.loads(file.metadata()["privarena"])
        if header["format"] not in (FORMAT, TABLE_FORMAT):
            raise PrivacyError(f"it has format {header['format']!r}, and this version reads 1 and {TABLE_FORMAT}")
        tensors, kind, report = (
            safetensors.torch.load(path.read_bytes()),
            header["kind"],
            Report.recomputed(header["report"]),
        )
        if kind in ("table", "products"):
            table = TableSchema(**header["schema"])
            rows = stored.generator(table, tensors, header) if kind == "table" else stored.migrated(table, tensors)
            return Fitted(table, rows, 1, report)
        schema = ImageSchema(**header["schema"])
        if kind == "gaussians":
            return Fitted(schema, Gaussians(**tensors), header["groups"], report)
        if kind == "own" and module is None:
            raise PrivacyError("it was trained with a generator of your own, so pass one like it as generator=")
        module = copy.deepcopy(module) if module and kind == "own" else Default(schema.classes, schema.shape)
        module.load_state_dict({name[7:]: tensors.pop(name) for name in list(tensors) if name.startswith("module.")})
        return Fitted(schema, Network(**tensors, module=module), header["groups"], report)
    except (SafetensorError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise PrivacyError(f"{path} can't be read: {str(error).rstrip('.')}.") from error
