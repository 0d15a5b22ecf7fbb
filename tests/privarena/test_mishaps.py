"""A full disk and Ctrl-C lose nothing, and say what was spent."""

import contextlib
import hashlib
import resource
import shutil

import pytest

from privacy import LedgerFile
from privarena.tasks import classification

RUN = ["run", "-m", "defense=dp_sgd", "attack=none", "epochs=1", "seed=0,1", "ledger=l.json", "out=o"]


@contextlib.contextmanager
def full_disk():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def entries(folder):
    return len(LedgerFile(folder / "l.json").report(1e-5).to_dict()["ledger"]["entries"])


def test_a_full_disk_stops_a_sweep_before_it_spends_and_leaves_no_half_release(cli, tmp_path):
    with full_disk():
        done = cli(*RUN)
    assert (done.status, "has no room" in done.err, entries(tmp_path)) == (2, True, 0)
    assert (cli(*RUN).status, entries(tmp_path)) == (0, 2)
    release = next(tmp_path.glob("o/runs/*/release"))
    whole = (release / "model.safetensors").read_bytes()
    assert hashlib.sha256(whole).hexdigest() in (release / "privacy.html").read_text()
    assert cli("account", f"report={release / 'privacy.json'}").status == 0
    shutil.rmtree(release)
    with full_disk():
        assert cli(*RUN).status == 2
    assert (cli(*RUN).status, entries(tmp_path)) == (0, 2)
    assert (release / "model.safetensors").read_bytes() == whole


def test_synthesize_spends_nothing_on_a_full_disk(cli, tmp_path):
    (tmp_path / "in.csv").write_text("a\n" + "x\ny\n" * 50)
    (tmp_path / "s.yaml").write_text("columns: {a: {values: [x, y]}}")
    words = ["synthesize", "input=in.csv", "schema=s.yaml", "epsilon=1", "ledger=l.json", "budget=1.1", "out=o"]
    with full_disk():
        assert "has no room" in cli(*words).err
    done = cli(*words)
    assert (done.status, "now holds ε = 1" in done.out) == (0, True)


def test_ctrl_c_says_what_stays_charged(cli):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(classification, "save_model", interrupt)
        done = cli(*RUN)
    assert done.status == 130
    assert "now holds ε = 3" in done.err
    assert cli(*RUN).status == 0
