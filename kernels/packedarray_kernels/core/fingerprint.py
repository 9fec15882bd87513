"""A digest of the kernel sources, which the names of cached machine code carry."""

import hashlib
from pathlib import Path

_SOURCES = sorted(Path(__file__).parent.parent.rglob("*.py"))
FINGERPRINT = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]
