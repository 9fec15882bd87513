"""The CPU back end: the entry points of `backend.Backend`, and some that only the CPU has."""

from . import matvec
from .folds import fold
from .indexed import atomic_kernel, gather, scatter, scatter_in_order, store_kernel
from .jit import target
from .maps import (
    apply,
    change_bit_order,
    clear_then_set,
    convert,
    copy_rows,
    find_nonzero,
    fits,
    indices_fit,
    lookup,
    prepare,
)

__all__ = [
    "apply",
    "atomic_kernel",
    "change_bit_order",
    "clear_then_set",
    "convert",
    "copy_rows",
    "find_nonzero",
    "fits",
    "fold",
    "gather",
    "indices_fit",
    "lookup",
    "matvec",
    "prepare",
    "scatter",
    "scatter_in_order",
    "store_kernel",
    "target",
]
