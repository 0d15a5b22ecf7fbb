"""Data sets that come inside the dependencies. They take `root` only so that a sweep can set it for all its data."""

from pathlib import Path

import torch

from privacy.errors import require_extra
from privarena.data.records import Records, Source

_ELEMENTS = ["C", "N", "O", "S", "F", "Cl", "Br", "I", "P", "B", "Si"]  # and a twelfth place for any other


def digits(root: str | None = None) -> Source:
    """scikit-learn's 1,797 handwritten digits (Alpaydin and Kaynak, UCI), scaled from their fixed range of 0 to 16."""
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    return Source(
        Records(torch.tensor(images).float().view(-1, 1, 8, 8) / 8 - 1, torch.tensor(labels)), 10, pixels=(-1, 1)
    )


def nci(root: str | None = None) -> Source:
    """RDKit's 5,000 molecules from the US National Cancer Institute, less the few that it can't parse.

    They come with no label, so one is computed: whether Crippen's estimate of logP is above 2.2. An atom's features
    are its element (12), degree (7) and number of hydrogens (5), each one-hot.
    """
    require_extra("graph", "rdkit", "torch_geometric")
    from rdkit import Chem, RDConfig, rdBase
    from rdkit.Chem.Crippen import MolLogP
    from torch_geometric.data import Data

    from attacks.graph import FeatureSchema
    from privarena.data.molecules import LOG_P

    lines = (Path(RDConfig.RDDataDir) / "NCI" / "first_5K.smi").read_text().splitlines()
    graphs, labels = [], []
    with rdBase.BlockLogs():
        for molecule in filter(None, (Chem.MolFromSmiles(line.split()[0]) for line in lines)):
            places = [
                (
                    _ELEMENTS.index(atom.GetSymbol()) if atom.GetSymbol() in _ELEMENTS else 11,
                    12 + min(atom.GetDegree(), 6),
                    19 + min(atom.GetTotalNumHs(), 4),
                )
                for atom in molecule.GetAtoms()
            ]
            x = torch.zeros(len(places), 24).scatter_(1, torch.tensor(places), 1)
            graphs.append(Data(x=x, edge_index=torch.tensor(Chem.GetAdjacencyMatrix(molecule)).nonzero().T))
            labels.append(int(MolLogP(molecule) > LOG_P))
    schema = FeatureSchema({"element": 12, "degree": 7, "hydrogens": 5}, degree="degree")
    return Source(Records(graphs, torch.tensor(labels)), 2, schema=schema, elements=[*_ELEMENTS, "*"])
