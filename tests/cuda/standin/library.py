"""Make Python functions loadable as `libcuda.so.1`, with no C compiler."""

import atexit
import ctypes
import struct
import tempfile
from pathlib import Path

from llvmlite import binding

SONAME = "libcuda.so.1"
NOT_SUPPORTED = 801

# Every driver function takes at most this many integers or pointers. A caller that passes fewer leaves
# junk in the rest, which is never read.
_ARGUMENT_COUNT = 11
_Function = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * _ARGUMENT_COUNT)


def load(functions):
    """Load a library that exports ``functions``, by name and through `cuGetProcAddress`."""

    def get_proc_address(name, result, *_):
        address = addresses.get(ctypes.string_at(name).decode(), addresses["unsupported"])
        ctypes.c_uint64.from_address(result).value = address
        return 0

    extra = {"cuGetProcAddress_v2": get_proc_address, "unsupported": lambda *_: NOT_SUPPORTED}
    addresses = _native_entry_points(functions | extra)
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    path = Path(folder.name, SONAME)
    path.write_bytes(_shared_object(addresses))
    ctypes.CDLL(str(path))


def _native_entry_points(functions):
    """Addresses that call the functions until Python exits, and then just report success.

    cuda.core frees its handles from C++ destructors, some of which run after the interpreter has gone.
    """
    callbacks = {name: _Function(function) for name, function in functions.items()}
    targets = {name: ctypes.cast(callback, ctypes.c_void_p).value for name, callback in callbacks.items()}
    arguments = ", ".join(f"i64 %a{k}" for k in range(_ARGUMENT_COUNT))
    source = "@alive = global i1 true\n" + "".join(
        f"""define i32 @{name}({arguments}) {{
              %alive = load i1, ptr @alive
              br i1 %alive, label %call, label %gone
            call:
              %status = call i32 inttoptr (i64 {target} to ptr)({arguments})
              ret i32 %status
            gone:
              ret i32 0
            }}"""
        for name, target in targets.items()
    )
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(source), machine)
    engine.finalize_object()
    alive = ctypes.c_bool.from_address(engine.get_global_value_address("alive"))
    addresses = {name: engine.get_function_address(name) for name in callbacks}
    engine.detach()  # The machine code is never freed.

    @atexit.register
    def disconnect():
        alive.value = False
        callbacks.clear()

    return addresses


def _shared_object(addresses):
    """A 64-bit ELF library with no code: each of its symbols is an absolute address."""
    names, symbols = b"\0" + SONAME.encode() + b"\0", bytes(24)
    for name, address in addresses.items():
        global_function, absolute = 0x12, 0xFFF1
        symbols += struct.pack("<IBBHQQ", len(names), global_function, 0, absolute, address, 0)
        names += name.encode() + b"\0"
    # The hash table has one bucket, whose chain runs from the last symbol down to the first.
    count = len(addresses)
    hashes = struct.pack(f"<{count + 4}I", 1, count + 1, count, 0, *range(count))

    dynamic_at, dynamic_size = 64 + 3 * 56, 7 * 16
    symbols_at = dynamic_at + dynamic_size
    hashes_at = symbols_at + len(symbols)
    names_at = hashes_at + len(hashes)
    # DT_HASH, DT_STRTAB, DT_SYMTAB, DT_STRSZ, DT_SYMENT, DT_SONAME and DT_NULL
    dynamic = struct.pack("<14Q", 4, hashes_at, 5, names_at, 6, symbols_at, 10, len(names), 11, 24, 14, 1, 0, 0)

    def segment(kind, start, size, alignment):
        read_write = 6
        return struct.pack("<IIQQQQQQ", kind, read_write, start, start, start, size, size, alignment)

    with open("/proc/self/exe", "rb") as interpreter:
        identity, machine = struct.unpack("<16s2xH", interpreter.read(20))
    header = struct.pack("<16sHHIQQQIHHHHHH", identity, 3, machine, 1, 0, 64, 0, 0, 64, 56, 3, 0, 0, 0)
    loaded = segment(1, 0, names_at + len(names), 1 << 16)
    plain_stack = segment(0x6474E551, 0, 0, 16)
    segments = loaded + segment(2, dynamic_at, dynamic_size, 8) + plain_stack
    return header + segments + dynamic + symbols + hashes + names
