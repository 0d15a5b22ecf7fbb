"""Finding a public data set's file, and fetching it from its publisher if it is missing."""

import gzip
import hashlib
import http.client
import sys
import urllib.request
import zlib
from pathlib import Path

from privacy.files import replacing
from privarena.errors import UsageError

MOST_BYTES = 500_000_000
CACHE = "~/.cache/privarena"
_MNIST = "https://storage.googleapis.com/cvdf-datasets/mnist/"
_FASHION = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"
# MD5, where one is published: Fashion-MNIST's in its README, and MNIST's in torchvision.
CHECKSUMS = {
    f"{_MNIST}train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    f"{_MNIST}train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
    f"{_MNIST}t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
    f"{_MNIST}t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
    f"{_FASHION}train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    f"{_FASHION}train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
    f"{_FASHION}t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
    f"{_FASHION}t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
}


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
            if getattr(response, "length", 0):
                raise EOFError("it was cut off")
        if url in CHECKSUMS and hashlib.md5(contents, usedforsecurity=False).hexdigest() != CHECKSUMS[url]:
            raise OSError("its checksum isn't the published one")
        plain = gzip.decompress(contents) if url.endswith(".gz") else contents
    except (OSError, EOFError, zlib.error, http.client.HTTPException) as error:
        raise UsageError(f"{path} is missing, and fetching {url} failed ({error}). {remedy}") from error
    with replacing(path) as file:
        file.write(contents if path.suffix == ".gz" else plain)
    return path
