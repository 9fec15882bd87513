"""Loads `_interop.numba` when Numba or numba-cuda first compiles anything, without importing Numba.

An array's ``_numba_type_`` loads it too, but a kernel that makes its own arrays with ``pk.zeros`` or
``pk.frombuffer`` is passed none.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

from packedarray_kernels.runtime.importing import when_imported

# Each compiler's module of events, and an event that comes before it types a function.
_EVENTS = {"numba.core.event": "numba:compile", "numba.cuda.core.event": "numba-cuda:compiler_lock"}


def watch() -> None:
    for module in _EVENTS:
        when_imported(module, functools.partial(_listen, module))


def _listen(module: str) -> None:
    event = sys.modules[module]

    class Loading(event.Listener):  # type: ignore[name-defined, misc]
        def on_start(self, started: Any) -> None:
            if "built_in" not in (started.data or ()):  # The library's own kernels do not pass through Numba's typing.
                from . import numba  # noqa: F401

        def on_end(self, _: Any) -> None:
            pass

    event.register(_EVENTS[module], Loading())
