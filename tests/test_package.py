"""What an install from a wheel holds, and what it says without the extras."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDERS = {"attacks": "attacks", "generative": "generative", "privacy": "privacy", "privarena": "privarena"}
FOLDERS["conf"] = "privarena/conf"
EXTRAS = ["torch_geometric", "rdkit", "transformers", "accelerate", "rouge_score", "presidio_analyzer"]
WITHOUT_EXTRAS = f"""
import sys
sys.modules.update(dict.fromkeys({EXTRAS}))
from privarena.cli import main
for words in sys.argv[1:]:
    assert main(words.split()) == 2, words
import privacy.integrations.trainer
"""


def test_the_wheel_holds_every_source_file_and_nothing_else(tmp_path):
    source = tmp_path / "source"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    expected = {
        f"{FOLDERS[folder]}/{path.relative_to(source / folder).as_posix()}"
        for folder in FOLDERS
        for path in (source / folder).rglob("*.*")
    }
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
    assert {f"{name}/py.typed" for name in ("attacks", "generative", "privacy", "privarena")} < expected


def test_each_missing_extra_names_its_install_command(tmp_path):
    (tmp_path / "a.txt").write_text("Some words.")
    commands = {
        "run data=nci": "graph",
        "run data=social": "graph",
        "run attack=extraction": "text",
        "run data=lines data.file=a.txt attack=extraction": "text",
        "run attack=attribute": "text",
        "anonymize input=a.txt out=o": "text",
    }
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_EXTRAS, *commands], cwd=tmp_path, capture_output=True, text=True
    )
    named = [line.rpartition("pip install ")[2] for line in done.stderr.splitlines() if "pip install" in line]
    assert named[: len(commands)] == [f"'privarena[{extra}]'" for extra in commands.values()], done.stderr
    assert named[-1] == "'privarena[trainer]'"
