"""Marks the words whose address has left the library. Other code may write those at any time, without the GIL."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

# The mark is the weak reference itself, which compiled code finds in one load. It lasts as long as the words do.
_LENT: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def lend(words: Any) -> Any:
    """Give back a view's ``data``, marked for good. Whatever hands out that array, or its address, must call this."""
    if type(words) is np.ndarray and not weakref.getweakrefcount(words):
        _LENT[id(words)] = words
    return words
