"""The commonest views. They are made alike for every kind of array, so they need no plan, and skip the dispatcher.

Each takes a view or a PackedArray and then at least one argument, and gives the same sort. Once the compiler is loaded,
each is replaced by its twin. So always write ``quick_views.reshape``, and never import one by name.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from packedarray_kernels.core.device import View

from .. import _layout
from .._planning import blocks, dispatch
from .._planning.operands import packed_view, unwrap, wrap
from . import shaping
from .indexing import get_and_set

Viewer: TypeAlias = Callable[..., Any]


def _until_twin(name: str, define: Callable[..., Any], make_twin: Callable[[Viewer], Viewer]) -> Viewer:
    def in_python(array: Any, *rest: Any) -> Any:
        return define(array, *rest) if type(array) is View else wrap(define(packed_view("self", array), *rest))

    def first(array: Any, *rest: Any) -> Any:
        if not dispatch.uses_twins():
            return in_python(array, *rest)
        twin = globals()[name] = make_twin(in_python)
        return twin(array, *rest)

    return first


def _as_numpy_does(function: Callable[..., Any]) -> Viewer:
    def define(view: View, *settings: Any) -> View:
        return _layout.by_numpy(view, function, *map(blocks.values_of, map(unwrap, settings)))

    return _until_twin(function.__name__, define, partial(dispatch.rearranger, define))


index = _until_twin("index", get_and_set.get, partial(dispatch.slicer, reading=True))  # One element is a scalar.
reshape = _until_twin("reshape", shaping.reshape, dispatch.reshaper)
ravel = _until_twin("ravel", lambda view, minus_one: shaping.ravel(view), dispatch.reshaper)
transpose = _until_twin("transpose", shaping.transpose, dispatch.transposer)
swap = _until_twin("swap", lambda view, axes: shaping.swapaxes(view, *axes), partial(dispatch.transposer, swaps=True))
squeeze, diagonal = _as_numpy_does(np.squeeze), _as_numpy_does(np.diagonal)
