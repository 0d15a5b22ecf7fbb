"""A graph as points, labels and lines, for a report to draw."""

from typing import Any

import networkx as nx
import numpy as np
from torch_geometric.data import Data

from privarena.data.records import Source


def drawing(graph: Data, source: Source) -> dict[str, Any]:
    """Positions are from 0 to 100. Every bond is one line, whatever its order."""
    assert source.schema is not None
    edges = [(a, b) for a, b in graph.edge_index.T.tolist() if a < b]
    labels, places = [""] * len(graph.x), None
    if source.elements:
        x = source.schema.unstandardised(graph.x)
        elements, counts = (x[:, source.schema.columns[key]].argmax(1).tolist() for key in ("element", "hydrogens"))
        labels = [
            source.elements[one] + ("", "H", *(f"H{n}" for n in "₂₃₄₅"))[n]
            for one, n in zip(elements, counts, strict=True)
        ]
        places = _as_molecule(elements, edges) if len(edges) <= 1.3 * len(labels) else None
    if places is None:
        plain = nx.empty_graph(len(labels))
        plain.add_edges_from(edges)
        places = np.array(list(nx.spring_layout(plain, seed=0).values())) * 8
    places = places - (places.max(0) + places.min(0)) / 2
    places = 50 + places * 88 / max(np.ptp(places, axis=0).max(), 9)
    return {"labels": labels, "places": places.round(1).tolist(), "edges": edges}


def _as_molecule(elements: list[int], edges: list[tuple[int, int]]) -> np.ndarray:
    """In RDKit's canonical order, so that equal graphs look alike."""
    from rdkit import Chem
    from rdkit.Chem import rdDepictor

    def built(order: list[int]) -> Any:
        molecule = Chem.RWMol()
        for node in np.argsort(order).tolist():
            molecule.AddAtom(Chem.Atom(0))
            molecule.GetAtomWithIdx(order[node]).SetIsotope(1 + elements[node])
        for a, b in sorted(sorted((order[a], order[b])) for a, b in edges):
            molecule.AddBond(a, b, Chem.BondType.SINGLE)
        molecule.UpdatePropertyCache(strict=False)
        return molecule

    ranks = list(Chem.CanonicalRankAtoms(built(list(range(len(elements))))))
    rdDepictor.Compute2DCoords(molecule := built(ranks))
    return molecule.GetConformer().GetPositions()[ranks, :2]
