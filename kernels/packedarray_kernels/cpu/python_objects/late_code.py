"""Functions that compiled code calls by number, each of which is compiled when it is first needed.

Whatever is left out of an entry in this way shortens the wait for a program's first result.
"""

from __future__ import annotations

from ...core.builder import Value
from ..simd.vectors import Pointer
from .objects import Object


class LateCode:
    """``table`` has an address or 0 for each number, and Python's ``compile(number)`` gives a missing one."""

    def __init__(self, table: Pointer, compile: Object) -> None:
        self.b = table.builder
        self.table = table
        self.compile = compile

    def address(self, number: Value | int) -> Value:
        """It needs the GIL, and other threads may run meanwhile."""
        with self.b.when(self.table[number].eq(0)):
            self.table[number] = self.compile.ask(self.b.integer(number))
        return self.table[number]

    def call(self, number: int, *arguments: Pointer | Value | int) -> Value:
        """Call a function that gives 0 only if Python has raised. The caller then does the same."""
        result = self.b.call_address(self.address(number), *arguments)
        self.b.return_if(result.eq(0), result)
        return result
