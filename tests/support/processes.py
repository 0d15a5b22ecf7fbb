"""What a test gives to the Python processes that it starts."""

import os
from pathlib import Path

TESTS = Path(__file__).parents[1]


def environment(**variables):
    """With `support` importable, beside the folder of `sitecustomize.py`, which makes imports faster."""
    folders = [TESTS.parent, TESTS, *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders)), **variables}
