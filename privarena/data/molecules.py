"""Molecules as graphs of heavy atoms, from files of SMILES."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from rdkit import Chem, RDConfig, rdBase
from rdkit.Chem.Crippen import MolLogP
from torch import Tensor
from torch_geometric.data import Data

from attacks.graph import FeatureSchema
from generative.columns import spelling
from privarena.data.files import located
from privarena.data.records import Records, Source, skipped
from privarena.data.tables import folded, read_table, read_text
from privarena.errors import UsageError

MOST_ATOMS = 500
LOG_P = 2.2
_SMILES = re.compile(r"\S+( +\|.*\|)?")  # with any extension. RDKit would take more words for a name.
_FIELDS = {"element": 119, "charge": 7, "degree": 9, "chirality": 3, "hydrogens": 6, "aromatic": 2, "hybridisation": 9}
SCHEMA = FeatureSchema(_FIELDS, degree="degree")
BOND_FIELDS = {"order": 5, "conjugated": 2}
_ORDERS = {"SINGLE": 0, "DOUBLE": 1, "TRIPLE": 2, "AROMATIC": 3}  # and a fifth place for any other
_STARTS = torch.tensor([part.start for part in SCHEMA.columns.values()])
_ELEMENTS = ["*", *(Chem.GetPeriodicTable().GetElementSymbol(number) for number in range(1, 119))]


def graph_of(molecule: Any, *, bonds: bool = False) -> Data:
    """A charge or a count beyond its field takes the field's last value. With `bonds`, edges have `BOND_FIELDS`."""
    values = torch.tensor(
        [
            [
                atom.GetAtomicNum(),
                max(atom.GetFormalCharge() + 3, 0),
                atom.GetDegree(),
                int(atom.GetChiralTag()),
                atom.GetTotalNumHs(),
                atom.GetIsAromatic(),
                int(atom.GetHybridization()),
            ]
            for atom in molecule.GetAtoms()
        ]
    ).minimum(torch.tensor(list(_FIELDS.values())) - 1)
    x = torch.zeros(len(values), SCHEMA.width).scatter_(1, values + _STARTS, 1)
    graph = Data(x=x, edge_index=torch.tensor(Chem.GetAdjacencyMatrix(molecule)).nonzero().T)
    if bonds:
        own = [molecule.GetBondBetweenAtoms(*ends) for ends in graph.edge_index.T.tolist()]
        places = [(_ORDERS.get(bond.GetBondType().name, 4), 5 + bond.GetIsConjugated()) for bond in own]
        graph.edge_attr = torch.zeros(len(own), 7).scatter_(1, torch.tensor(places, dtype=torch.long).view(-1, 2), 1)
    return graph


@cache
def _public_statistics() -> dict[str, Tensor]:
    """Each column's mean and deviation over 500 of RDKit's NCI molecules, so that they reveal nothing of the data."""
    lines = (Path(RDConfig.RDDataDir) / "NCI" / "first_5K.smi").read_text().splitlines()[::10]
    x = torch.cat([graph_of(one).x for line in lines if (one := parsed(line.split()[0]))])
    return {"mean": x.mean(0), "std": x.std(0)}


def parsed(smiles: str) -> Any:
    """The molecule, or None if RDKit can't read it, or it is empty, too large or has too high a degree."""
    with rdBase.BlockLogs():
        molecule = Chem.MolFromSmiles(smiles) if len(smiles) <= 20 * MOST_ATOMS and _SMILES.fullmatch(smiles) else None
    if molecule is None or not 0 < molecule.GetNumAtoms() <= MOST_ATOMS:
        return None
    return molecule if all(atom.GetDegree() < _FIELDS["degree"] for atom in molecule.GetAtoms()) else None


def load(
    file: str | None,
    root: str | None,
    label: str | None = None,
    classes: Sequence[Any] = (0, 1),
    column: str = "smiles",
    url: str | None = None,
    offline: bool = True,
    file_encoding: str | None = None,
    bonds: bool = False,
    standardise: bool = False,
) -> Source:
    """A table with a `column` of SMILES, or a .smi file, whose lines each start with one.

    With no `label` column, one is computed: whether Crippen's estimate of logP is above 2.2. With `bonds`, each
    edge has its bond's order and conjugation. `standardise` centres and scales the atoms' features by public figures.
    """
    for key, value in (("bonds", bonds), ("standardise", standardise)):
        if not isinstance(value, bool):
            raise UsageError(f"data.{key} must be true or false; got {value!r}.")
    schema = replace(SCHEMA, edge_fields=BOND_FIELDS if bonds else {})
    schema = replace(schema, **_public_statistics()) if standardise else schema  # type: ignore[arg-type]
    if file is None:
        raise UsageError("Name your CSV or .smi file with data.file=FILE.")
    path, ragged = located(str(file), root, url, offline), list[int]()
    rows: Iterable[tuple[int, str, str]]
    if path.suffix.lower() == ".smi":
        if label is not None:
            raise UsageError("A .smi file has no columns. Leave data.label out, or use a CSV file.")
        lines = enumerate(map(str.split, read_text(path, file_encoding).split("\n")), 1)
        rows = [
            (n, words[0], "") for n, words in lines if words and words[0][0] != "#" and folded(words[0]) != "smiles"
        ]
    else:
        table = read_table(path, [column] if label is None else [column, str(label)], encoding=file_encoding)
        answers = [""] * len(table.lines) if label is None else table.column(str(label))
        rows, ragged = zip(table.lines, table.column(column), answers, strict=True), table.ragged
    numbers = {spelling(str(name)): number for number, name in enumerate(classes)}
    graphs, labels, unreadable, unlabelled = [], [], list(ragged), []
    for line, smiles, answer in rows:
        if label is not None and spelling(answer) not in numbers:
            unlabelled.append(line)
        elif (molecule := parsed(smiles)) is None:
            unreadable.append(line)
        else:
            graphs.append(graph := graph_of(molecule, bonds=bonds))
            graph.x = schema.standardised(graph.x)
            labels.append(int(MolLogP(molecule) > LOG_P) if label is None else numbers[spelling(answer)])
    notes = skipped(path, unreadable, f"no readable molecule of up to {MOST_ATOMS} atoms")
    notes += skipped(path, unlabelled, f"{label} not among data.classes={list(classes)}")
    if not graphs:
        raise UsageError(" ".join([f"{path} holds no usable molecule.", *notes]))
    records = Records(graphs, torch.tensor(labels))
    return Source(records, 2 if label is None else len(classes), schema=schema, elements=_ELEMENTS, notes=notes)
