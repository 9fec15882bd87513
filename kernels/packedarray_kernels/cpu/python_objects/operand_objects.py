"""The operands that have a structure, as emitted code reads and makes them: a `View`, and an index or a shape."""

from __future__ import annotations

from ...core.builder import Value
from ...core.device import Form, View
from ...core.element import Element
from ..simd.vectors import Pointer
from .objects import Object, new_instance, new_integer


class ViewObject:
    """A `View` at run time. Its axes are numbered from the outermost."""

    def __init__(self, view: Object) -> None:
        self._view = view
        self.shape = view.slot(View, "shape")
        self.strides = view.slot(View, "strides")

    @property
    def storage(self) -> tuple[Pointer, Value]:
        """The byte that the offset counts from, and whether the highest bit is first. The view must be on the host.

        They come together so that no reader can overlook the order.
        """
        words = self._view.slot(View, "data")
        return words.data, words.is_big_endian

    @property
    def has_unlent_words(self) -> Value:
        """Whether only the library can reach the storage. A view that is not packed is of a user's array."""
        return self._view.slot(View, "data").is_unlent & self.form.slot(Form, "packed").truth()

    @property
    def form(self) -> Object:
        return self._view.slot(View, "form")

    @property
    def bits(self) -> Value:
        return self.form.slot(Form, "element").slot(Element, "bits").integer()

    @property
    def layout(self) -> tuple[Object, Object, Object]:
        """The form, the shape and the strides."""
        return self.form, self.shape, self.strides

    @property
    def offset(self) -> Value:
        return self._view.slot(View, "offset").integer()

    @property
    def writeable(self) -> Value:
        return self._view.slot(View, "writeable").truth()

    @property
    def ndim(self) -> Value:
        return self.shape.length

    def length(self, axis: Value) -> Value:
        return self.shape[axis].integer()

    def stride(self, axis: Value) -> Value:
        return self.strides[axis].integer()

    def with_layout(self, shape: Object, strides: Object, offset: Object | None = None) -> Object:
        """A new view of the same storage, by default at the same offset."""
        fields = {name: self._view.slot(View, name) for name in ("data", "form", "offset", "writeable")}
        fields |= {"offset": offset} if offset else {}
        return new_view(self._view.type, shape=shape, strides=strides, **fields)

    def holding(self, part: ViewObject) -> Object:
        """``part`` in this view's storage, counted from its offset. It is read-only if either is."""
        fields = {name: part._view.slot(View, name) for name in ("form", "shape", "strides", "writeable")}
        fields["writeable"] = self._view.slot(View, "writeable").unless(self.writeable, fields["writeable"])
        offset = new_integer(self.offset + part.offset)
        return new_view(self._view.type, data=self._view.slot(View, "data"), offset=offset, **fields)


def new_view(
    view_type: Object, *, data: Object, form: Object, shape: Object, strides: Object, offset: Object, writeable: Object
) -> Object:
    fields = {"data": data, "form": form, "shape": shape, "strides": strides, "offset": offset, "writeable": writeable}
    return new_instance(view_type, View, **fields)


class KeyObject:
    """The object at an address, which is a tuple of items or one item alone, as an index or a shape may be."""

    def __init__(self, at: Pointer, tuple_type: Object) -> None:
        b = at.builder
        key = Object.at_address(at[0])
        first = b.variable(at.address)
        count = b.variable(1)
        with b.when(key.has_type(tuple_type)):
            first.value = key.items.address
            count.value = key.length
        self._items = b.pointer(first.value)
        self.count = count.value

    def __getitem__(self, k: Value) -> Object:
        return Object.at_address(self._items[k])
