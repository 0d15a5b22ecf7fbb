"""What the two readers of a network's node and edge files have in common."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from generative.columns import spelling
from privacy.errors import require_count
from privarena.data.files import located
from privarena.data.records import skipped
from privarena.data.tables import Table, folded, read_table
from privarena.errors import UsageError

COLUMNS = (
    " Each file needs a header. If yours has other names, give those of the node's id and of an edge's two ends, as in "
    "data.columns=[id,from,to], and data.label=NAME."
)


def paths_of(nodes: str | None, edges: str | None, root: str | None, attributes: Any, columns: Any) -> list[Path]:
    if nodes is None or edges is None:
        raise UsageError("Name your two CSV files with data.nodes=FILE data.edges=FILE.")
    if isinstance(attributes, str) or len(columns) != 3:
        raise UsageError("data.attributes must be a list, and data.columns a list of three: [node,source,target].")
    paths = [located(str(name), root, None, True) for name in (nodes, edges)]
    for path in (path for path in paths if not path.is_file()):
        raise UsageError(f"There is no file {path}. Give its folder as data.root; docs/graphs.md has its columns.")
    return paths


def other_columns(table: Table, used: Iterable[str]) -> list[str]:
    taken = set(map(folded, used))
    return [name for name in table.header if name and folded(name) not in taken]


def node_id(cell: str) -> str:
    """One empty cell makes pandas write whole numbers as 7.0, and numpy.savetxt writes 7.000000000000000000e+00."""
    if re.fullmatch(r"\d\.\d+e\+(0\d|1[0-4])", cell) and float(cell).is_integer():
        return str(int(float(cell)))
    return cell[:-2] if cell.endswith(".0") and cell[:-2].isdecimal() else cell


def numbered(values: Iterable[Any]) -> dict[str, int]:
    return {name: number for number, name in enumerate(dict.fromkeys(spelling(str(value)) for value in values))}


def places_of(table: Table, name: str, ids: Sequence[str], rows: Iterable[int]) -> dict[str, int]:
    """The number of each node in `rows`, by its id."""
    places: dict[str, int] = {}
    for row in rows:
        if ids[row] in places:
            raise UsageError(f"{table.path} has the same {name} twice, the second time on line {table.lines[row]}.")
        places[ids[row]] = len(places)
    return places


def words_in(table: Table, name: str, width: int, rows: Iterable[int]) -> list[list[int]]:
    """For each of `rows`, the places of the ones that its cell lists."""
    cells, found = table.column(name), []
    require_count(f"data.words.{name}", width)
    for row in rows:
        found.append([*map(_whole, cells[row].split())])
        if not all(0 <= one < width for one in found[-1]):
            raise UsageError(
                f"{table.path}, line {table.lines[row]}: {name} must list numbers below {width}, split by spaces."
            )
    return found


def _whole(word: str) -> int:
    """Or −1. A lone number may have been saved as 7.0, but "no" isn't 0 here, and 3,0 is no way to write 3."""
    word = spelling(word) if "." in word or "+" in word else word
    return int(word) if word.isdecimal() else -1


def read_edges(
    path: Path, names: Sequence[str], places: Mapping[str, int], encoding: str | None
) -> tuple[np.ndarray, int, list[str]]:
    """Each row's two nodes, as [2, edges] in the file's order; how many rows; and a note on those of no known pair."""
    table, ends = read_table(path, names, COLUMNS, encoding), []
    for name in names:
        column = table.cells[table.place(name)].array
        ends.append(np.array([places.get(node_id(str(one)), -1) for one in column.categories], np.int64)[column.codes])
    is_known = (np.stack(ends) >= 0).all(0)
    notes = skipped(path, table.lines[~is_known].tolist() + table.ragged, "no pair of known nodes")
    return np.stack(ends)[:, is_known], len(table.lines), notes
