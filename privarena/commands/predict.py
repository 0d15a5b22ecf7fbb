"""`privarena predict`: a release's predictions for new rows."""

import sys
import warnings
from collections.abc import Sequence

from privacy.files import write_text
from privarena.commands import arguments
from privarena.errors import UsageError

_KINDS = {
    arguments.path: ("release", "input"),
    arguments.folder: ("out",),
    arguments.word: ("file_encoding",),
    arguments.names: ("keep",),
}


def run(words: Sequence[str]) -> int:
    given = arguments.settings(words, _KINDS, "predict")
    arguments.require_keys(given, ("release", "input", "out"), "release=outputs/my/release input=new.csv out=DIR")
    if (target := given["out"] / "predictions.csv").exists():
        raise UsageError(f"{target} is there already. Choose another folder, or move it away.")
    from privarena.data.cells import as_text
    from privarena.data.own_images import read_arrays
    from privarena.data.tables import read_table
    from privarena.deployment import load

    model, path, kept = load(given["release"]), given["input"], given.get("keep", [])
    if path.suffix.lower() in (".npz", ".npy"):
        arrays = read_arrays(path)
        if len(names := [name for name in ("features", "x", "images") if name in arrays]) != 1 or kept:
            raise UsageError(f"{path} must hold one array called features, x or images. keep= is for tables.")
        rows = arrays[names[0]]
    elif not model.columns:
        raise UsageError(f"{given['release']} has no encoding for a table's rows. Give its records as an .npz file.")
    else:
        needed = [*model.columns, *kept]
        rows = read_table(
            path, needed, " If one is unknown, add it with empty cells.", given.get("file_encoding")
        ).frame(needed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        found = model.predict(rows)
    for place, name in enumerate(kept):
        found.insert(place, name, rows[name].astype(str), allow_duplicates=True)
    for place in (place for place, kind in enumerate(found.dtypes) if kind.kind not in "if"):
        found.isetitem(place, found.iloc[:, place].map(as_text))
    given["out"].mkdir(parents=True, exist_ok=True)
    write_text(target, found.rename(columns=as_text).to_csv(index=False, lineterminator="\n"))
    for warning in caught:
        print(f"Warning: {warning.message}", file=sys.stderr)
    print(f"Wrote {len(found):,} predictions to {target}.")
    return 0
