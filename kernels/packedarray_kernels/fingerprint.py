"""A digest of the kernel sources. Numba's cache watches one file a function, so its keys must carry this."""

import hashlib
from pathlib import Path

_SOURCES = sorted(Path(__file__).parent.rglob("*.py"))
FINGERPRINT = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]
