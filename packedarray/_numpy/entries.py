"""Makers of the table's entries, which turn NumPy's arguments into those of an operation."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from packedarray_kernels.core.view import View

from .._ops import reductions, statistics, transfer
from .fallback import substitute


def on_packed(implementation: Callable[..., Any]) -> Callable[..., Any]:
    """An entry that needs its first argument to be the packed one."""

    def entry(first: Any, *args: Any, **kwargs: Any) -> Any:
        return implementation(first, *args, **kwargs) if isinstance(first, View) else NotImplemented

    return entry


def with_plain_options(implementation: Callable[..., Any]) -> Callable[..., Any]:
    """The same, where the other arguments are settings, to be unpacked if they are packed."""

    def entry(view: View, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = substitute((args, kwargs), View, transfer.unpack)
        return implementation(view, *args, **kwargs)

    return on_packed(entry)


def _reducing(function: Callable[..., Any], operation: Callable[..., Any]) -> Callable[..., Any]:
    """An entry that names its positional arguments as ``function`` does, since reductions order them variously."""

    def entry(view: View, *args: Any, **kwargs: Any) -> Any:
        if args:
            kwargs.update(zip(_parameter_names(function)[1:], args, strict=False))
        return operation(view, **{"axis": None} | kwargs)

    return on_packed(entry)


@functools.cache
def _parameter_names(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def reduction(function: Callable[..., Any], ufunc: np.ufunc, **fixed: Any) -> Callable[..., Any]:
    return _reducing(function, functools.partial(reductions.reduce, ufunc, **fixed))


def running(function: Callable[..., Any], ufunc: np.ufunc) -> Callable[..., Any]:
    return _reducing(function, functools.partial(reductions.accumulate, ufunc))


def arg_extreme(function: Callable[..., Any]) -> Callable[..., Any]:
    return _reducing(function, functools.partial(statistics.arg_extreme, greatest=function is np.argmax))


def moment(function: Callable[..., Any]) -> Callable[..., Any]:
    def operation(view: View, ddof: Any = 0, correction: Any = None, mean: Any = None, **options: Any) -> Any:
        if correction is not None and ddof:
            raise ValueError("ddof and correction can't be provided simultaneously.")
        centre = substitute(mean, View, transfer.unpack)
        return statistics.moment(view, function.__name__, ddof=correction or ddof, mean=centre, **options)

    return _reducing(function, operation)
