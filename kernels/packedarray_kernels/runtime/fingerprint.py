"""A digest of the release and of its kernel sources, which the names of cached machine code carry."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from .version import VERSION


def _sources(folder: Path) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = set(folders) - {"__pycache__"}  # It may hold thousands of kernels, which take long to list.
        yield from (os.path.join(parent, name) for name in names if ".py" in name)


def digest_of(folder: Path) -> str:
    """Of the version, and of the sources or bytecode in a folder. A frozen program has no such files."""
    contents = b"".join(Path(path).read_bytes() for path in sorted(_sources(folder)))
    return hashlib.sha256(VERSION.encode() + contents).hexdigest()[:12]


FINGERPRINT = digest_of(Path(__file__).parent.parent)
