"""Fused functions: NumPy-style code that is traced into one expression, and run in one pass.

The rest of this package is loaded when the first function is fused.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .function import Fused, Lowered, lowered

__all__ = ["Fused", "Lowered", "fuse", "lowered"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .function import Fused, Lowered, lowered

    return {"Fused": Fused, "Lowered": Lowered, "lowered": lowered}[name]


def fuse(function: Callable[..., Any]) -> Fused:
    """Compile a function of arrays into one pass, with no temporaries and exact integers.

    The body is run once on stand-ins, and again only for other dtypes, or for other shapes if it takes views. Integers
    in it never wrap, except through ``astype``.

    Parameters
    ----------
    function : callable
        It may use operators, integer and logical ufuncs, float ``+ - * /``, ``np.where``, ``clip``, ``rint``,
        ``floor``, ``astype``, `lookup` and other fused functions, and take views and rolls of its arguments. Its
        last step may be ``sum``, ``count_nonzero``, ``min``, ``max``, ``any`` or ``all``.

    Returns
    -------
    callable
        ``f(*arguments, out=None, dtype=None, overflow="raise")``. An integer result has the narrowest packed dtype
        that holds its range. With ``dtype`` or ``out``, ``overflow`` is "raise", "wrap" or "saturate".

    Examples
    --------
    >>> @pk.fuse
    ... def difference(a, b):
    ...     return a - b
    >>> a, b = pk.asarray([15, 0], pk.uint4), pk.asarray([1, 9], pk.uint4)
    >>> difference(a, b)
    PackedArray([14, -9], dtype=int5)
    >>> difference(a, b, dtype=pk.uint4, overflow="saturate")
    PackedArray([14,  0], dtype=uint4)
    """
    from .function import Fused

    return Fused(function)
