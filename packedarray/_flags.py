"""The ``flags`` of a packed array, and the mark on one that nothing has written."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import cast

from packedarray_kernels.core.device import View
from packedarray_kernels.core.views import is_dense

from ._layout import transposed
from ._planning.operands import Holder


class Unwritten:
    """Stands for True as the ``writeable`` of a new array and its views, and notes whether anything has asked.

    Whatever writes must ask first, compiled code included. No Python runs for that, so no interrupt can come in it.
    """

    __slots__ = ("_grant", "asked")
    __bool__ = property(attrgetter("_grant"))

    def __init__(self) -> None:
        self.asked: dict[None, bool] = {}
        self._grant = partial(self.asked.setdefault, None, True)


def unwritten(view: View) -> View:
    """A new host array, marked so that `is_unwritten` can tell."""
    return replace(view, writeable=cast(bool, Unwritten())) if view.device.is_host and view.size else view


def is_unwritten(view: View) -> bool:
    mark: object = view.writeable
    return isinstance(mark, Unwritten) and not mark.asked


class Flags:
    __slots__ = ("_array",)

    def __init__(self, array: Holder) -> None:
        self._array = array

    @property
    def writeable(self) -> bool:
        """Whether elements can be stored. Setting it affects this array, and views made from it afterwards."""
        return is_unwritten(self._array._view) or bool(self._array._view.writeable)

    @writeable.setter
    def writeable(self, value: bool) -> None:
        view = self._array._view
        if value and not view.writeable and not (view.device.is_host and view.data.flags.writeable):
            raise ValueError("cannot make this array writeable: its storage is read-only")
        self._array._view = replace(view, writeable=bool(value))

    @property
    def c_contiguous(self) -> bool:
        """Whether the elements follow one another in C order with no gaps."""
        return is_dense(self._array._view)

    @property
    def f_contiguous(self) -> bool:
        """The same, in Fortran order."""
        return is_dense(transposed(self._array._view))

    def __getitem__(self, name: str) -> bool:
        try:
            return bool(getattr(self, name.lower()))
        except AttributeError:
            raise KeyError(name) from None

    def __repr__(self) -> str:
        return "\n".join(f"  {name} : {self[name]}" for name in ("C_CONTIGUOUS", "F_CONTIGUOUS", "WRITEABLE"))
