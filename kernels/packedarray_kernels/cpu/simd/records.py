"""Structures of named 64-bit fields, in which kernels keep their settings and pass their work."""

from __future__ import annotations

from typing import Any, ClassVar, Generic, Self, TypeVar

from ...core.builder import Value
from .vectors import Pointer, VectorBuilder

_Read = TypeVar("_Read")


class Field(Generic[_Read]):
    """A named 64-bit field of a `Record`. Each subclass holds one kind of thing."""

    def __set_name__(self, owner: type[Record], name: str) -> None:
        assert name not in owner.fields, "a field that is declared twice would share the next one's place"
        self.index = len(owner.fields)
        owner.fields = {**owner.fields, name: self}

    def __get__(self, record: Record, owner: type[Record]) -> _Read:
        raise NotImplementedError

    def encode(self, value: Any) -> int:
        """What the field holds for a value that Python gives it."""
        return int(value)


class IntegerField(Field[Value]):
    """A number, a truth value, or an address in memory that outlives the record."""

    def __get__(self, record: Record, owner: type[Record]) -> Value:
        return record.at[self.index]

    def __set__(self, record: Record, value: Value | int) -> None:
        record.at[self.index] = value


class Record:
    """A structure in memory. A subclass lists its fields as `Field` attributes."""

    fields: ClassVar[dict[str, Field[Any]]] = {}

    def __init__(self, at: Pointer) -> None:
        self.at = at
        self.b = at.builder

    @classmethod
    def in_list(cls, first: Pointer, k: Value | int) -> Self:
        return cls(first + k * (8 * len(cls.fields)))

    @classmethod
    def on_stack(cls, b: VectorBuilder) -> Self:
        return cls(b.scratch(8 * len(cls.fields)))
