"""Finding a public data set's file, and fetching it from its publisher if it is missing."""

import gzip
import http.client
import sys
import urllib.request
import zlib
from pathlib import Path

from privacy.files import replacing
from privarena.errors import UsageError

MOST_BYTES = 500_000_000
CACHE = "~/.cache/privarena"


def located(name: str, root: str | None, url: str | None, offline: bool) -> Path:
    """With no `url`, `name` is a user's file, and `root` defaults to the working folder."""
    path = Path(str(root or (CACHE if url else ""))).expanduser() / Path(name).expanduser()
    return download(url, path, offline) if url and not path.exists() else path


def download(url: str, path: Path, offline: bool) -> Path:
    """A gzipped file is unzipped, unless `path` ends in .gz too."""
    remedy = f"Put {path.name} in that folder, or point data.root at the folder that holds it."
    if offline:
        raise UsageError(f"{path} is missing, and offline=true. {remedy}")
    try:
        with urllib.request.urlopen(url, timeout=20) as response:
            print(f"Downloading {url}", file=sys.stderr)
            contents = response.read(MOST_BYTES)
            if response.length:
                raise EOFError("it was cut off")
        plain = gzip.decompress(contents) if url.endswith(".gz") else contents
    except (OSError, EOFError, zlib.error, http.client.HTTPException) as error:
        raise UsageError(f"{path} is missing, and fetching {url} failed ({error}). {remedy}") from error
    with replacing(path) as file:
        file.write(contents if path.suffix == ".gz" else plain)
    return path
