"""The split, and the reader of IDX files."""

import gzip
import struct
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from privarena.data import idx
from privarena.data.records import Records, Source
from privarena.data.split import Split
from privarena.errors import UsageError

IMAGES = np.random.default_rng(0).integers(256, size=(30, 28, 28), dtype=np.uint8)
LABELS = np.arange(30, dtype=np.uint8) % 10
REAL = {
    "mnist": Path(__file__).parents[3] / "shared/data/mnist",
    "fashion_mnist": Path("/usr/share/datasets/fashion-mnist"),
}


@given(planted=st.sampled_from([0, 10, 20]), held_out=st.integers(0, 20), seed=st.integers(0, 99))
def test_the_parts_are_disjoint_and_only_planted_labels_are_wrong(planted, held_out, seed):
    source = Source(Records(torch.arange(100), torch.arange(100) % 3), 3)
    data = Split(test_size=10, held_out=held_out, planted=planted).apply(source, seed)
    parts = [data.train, data.planted_out, data.held_out, data.test]
    assert sorted(torch.cat([part.features for part in parts]).tolist()) == list(range(100))
    for part in (data.ordinary, data.held_out, data.test):
        assert (part.labels == part.features % 3).all()
    for part in (data.planted, data.planted_out):
        assert (part.labels != part.features % 3).all()
    assert len(data.planted) + len(data.planted_out) == 2 * planted
    assert data.ordinary.joined(data.planted).labels.equal(data.train.labels)


def encoded(array):
    return struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


def write(folder, rename=lambda name: f"{name}.gz", labels=LABELS):
    folder.mkdir(exist_ok=True)
    for part in ("train", "t10k"):
        for name, array in ((f"{part}-images-idx3-ubyte", IMAGES), (f"{part}-labels-idx1-ubyte", labels)):
            path = folder / rename(name)
            path.write_bytes(gzip.compress(encoded(array)) if path.suffix.lower() == ".gz" else encoded(array))


def load(root, name="mnist", url=None):
    return idx.load(name, url, str(root), offline=url is None)


@pytest.mark.parametrize("folder", [".", "mnist"])
@pytest.mark.parametrize("rename", ["{}.gz".format, str, lambda name: name.replace("-idx", ".idx"), str.upper])
def test_files_as_people_save_them(tmp_path, folder, rename):
    write(tmp_path / folder, rename)
    records = load(tmp_path).records
    assert records.features.equal(torch.tensor(IMAGES)[:, None] / 255)
    assert records.labels.tolist() == LABELS.tolist()


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (gzip.compress(encoded(IMAGES))[:-500], "cut off"),
        (gzip.compress(encoded(IMAGES)[:-1]), "cut off"),
        (b"", "cut off"),
        (b"<html>Not found</html>", "damaged"),
        (gzip.compress(encoded(LABELS)), "not an IDX file of images"),
        (gzip.compress(encoded(IMAGES) + b"0"), "more than"),
        (gzip.compress(encoded(IMAGES[:5])), "5 images"),
        (gzip.compress(struct.pack(">4I", 0x803, 2**31, 28, 28)), "limits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(tmp_path, contents, cause):
    write(tmp_path)
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(contents)
    with pytest.raises(UsageError, match=f"train-images-idx3-ubyte.gz.*{cause}"):
        load(tmp_path)


def test_missing_files_are_fetched_once_and_a_cut_off_download_is_not_kept(tmp_path):
    write(served := tmp_path / "served")
    whole = (last := served / "t10k-labels-idx1-ubyte.gz").read_bytes()
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        last.write_bytes(whole[:-5])
        with pytest.raises(UsageError, match=r"fetching .* failed"):
            load(tmp_path, url=url)
        last.write_bytes(whole)
        fetched = load(tmp_path, url=url)
        server.shutdown()
    assert fetched.fingerprint == load(tmp_path).fingerprint == load(served).fingerprint


def test_a_changed_file_is_not_served_an_old_result(cli):
    words = ["run", "data=mnist", "data.root=.", "data.held_out=0", "data.planted=0", "batch_size=10", "epochs=1"]
    write(Path())
    assert cli(*words, "offline=true", "out=out").status == 0
    write(Path(), labels=LABELS[::-1])
    assert "other settings, data" in cli(*words, "offline=true", "out=out").err


@pytest.mark.parametrize("name", REAL)
def test_the_real_sets(name):
    if not REAL[name].is_dir():
        pytest.skip(f"the files of {name} are absent")
    source = load(REAL[name], name)
    assert (len(source.records), len(source.test), source.records.shape) == (60000, 10000, (1, 28, 28))
    with pytest.raises(UsageError, match=f"holds {name}"):
        load(REAL[name], next(other for other in REAL if other != name))
