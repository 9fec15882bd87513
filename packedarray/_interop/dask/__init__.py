"""Making Dask right for packed chunks.

Dask turns every dtype into NumPy's, so it takes the int4 result of ``d + d`` for int8. It then skips
``astype("int8")``, and later arithmetic wraps at 4 bits. It has no hook for this. So the patches keep one
invariant, on which Dask's own logic is right: **every chunk is of the type that the array's meta says**.

They go in when `dask.array` is first given a packed array or dtype, and stay only if a self-check passes.
"""

from __future__ import annotations

import contextlib
import contextvars
import sys
import threading

_lock = threading.Lock()
_judging = contextvars.ContextVar("packedarray.judging_dask", default=False)
_verdicts: list[str] = []  # Once Dask has been judged: why it does not fit, which is empty if it does.


def require_patches() -> None:
    """Patch the `dask.array` that has been imported, or else leave it alone and raise the reason."""
    if _judging.get():
        return
    if not _verdicts:
        contextvars.Context().run(_judge)  # The caller's errstate must not sway the check.
    if _verdicts[0]:
        raise RuntimeError(_verdicts[0])


def _judge() -> None:
    _judging.set(True)
    # A thread may come here holding Dask's lock, which the check needs. So that one serves, where there is one.
    with getattr(sys.modules.get("dask.tokenize"), "tokenize_lock", _lock):
        if not _verdicts:
            _verdicts.append(_try_patches())


def _try_patches() -> str:
    if getattr(sys.modules["dask.array"].Array, "__module__", "") != "dask.array.core":
        return "Dask's array.query-planning would give wrong numbers for packed chunks: set it to False"
    with contextlib.ExitStack() as undo:
        try:
            from . import checks, patches

            patches.install(undo)
            checks.run()
        except Exception as error:
            return (
                f"packed chunks could give wrong numbers with Dask {sys.modules['dask'].__version__}, which failed "
                f"packedarray's self-check ({type(error).__name__}: {error}): install Dask 2025.1 to 2026.11, "
                "or give Dask unpacked arrays"
            )
        undo.pop_all()
    return ""
