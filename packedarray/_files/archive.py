"""The container: an uncompressed zip file whose members each start on a 64-byte boundary."""

from __future__ import annotations

import io
import itertools
import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

ALIGNMENT = 64
MANIFEST = "packedarray.json"
BLOCK_BYTES = 1 << 21

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # The signature, and the lengths of the name and the extra fields.
_SIGNATURE = b"PK\3\4"
_PADDING_FIELD = struct.Struct("<HHH")  # Android's zipalign field: its ID, its length and the alignment.
_PADDING_ID = 0xD935
_ZIP64_FIELD_BYTES = 20


class BadFile(Exception):
    """Why a file cannot be loaded, worded to follow its path."""


def damaged(cause: str) -> BadFile:
    return BadFile(f"is damaged: {cause}; restore it from a copy")


def write(file: IO[bytes], members: Iterable[tuple[str, Iterable[Any]]]) -> None:
    """Write each member from its name and its blocks of bytes."""
    import zipfile  # Slow to import, and most programs never need it.

    with zipfile.ZipFile(file, "w") as archive:
        for name, blocks in members:
            info = zipfile.ZipInfo(name)
            header_bytes = _LOCAL_HEADER.size + len(name.encode()) + _PADDING_FIELD.size + _ZIP64_FIELD_BYTES
            padding = -(file.tell() + header_bytes) % ALIGNMENT
            info.extra = _PADDING_FIELD.pack(_PADDING_ID, 2 + padding, ALIGNMENT) + bytes(padding)
            with archive.open(info, "w", force_zip64=True) as member:
                for block in blocks:
                    member.write(block)


class Member(NamedTuple):
    name: str
    start: int
    size: int
    checksum: int

    @property
    def stop(self) -> int:
        return self.start + self.size


def members_of(file: io.BufferedReader) -> dict[str, Member]:
    """Where each member lies. They are all inside the file, and none overlaps another."""
    import zipfile

    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    _check_magic(file.read(_LOCAL_HEADER.size + len(MANIFEST)))
    try:
        with zipfile.ZipFile(file) as archive:
            directory = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError) as error:
        raise BadFile(
            f"is truncated or damaged: its {size} bytes do not end in a zip directory ({error}); copy it again"
        ) from None
    # A cut can leave at the end the directory of some other zip file, which was saved here as an array of bytes.
    if not directory or (directory[0].filename, directory[0].header_offset) != (MANIFEST, 0):
        raise BadFile("is truncated or damaged: its zip directory does not match its start; copy it again")
    members = []
    for info in directory:
        if info.compress_type != zipfile.ZIP_STORED:
            raise BadFile(f"is damaged, or another tool has compressed {info.filename!r}: use the file as it was saved")
        if not 0 <= info.header_offset <= size - _LOCAL_HEADER.size:
            raise damaged(f"{info.filename!r} starts at byte {info.header_offset}, and the file has {size}")
        file.seek(info.header_offset)
        signature, *lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
        if signature != _SIGNATURE:
            raise damaged(f"{info.filename!r} has no zip header")
        members.append(Member(info.filename, file.tell() + sum(lengths), info.file_size, info.CRC))
    for member, limit in zip(members, [*(info.header_offset for info in directory[1:]), size], strict=True):
        if member.stop > limit:
            raise damaged(f"{member.name!r} claims {member.size} bytes, and has room for {limit - member.start}")
    return {member.name: member for member in members}


def _check_magic(head: bytes) -> None:
    signature, name = head[: len(_SIGNATURE)], head[_LOCAL_HEADER.size :]
    if not (_SIGNATURE.startswith(signature) and MANIFEST.encode().startswith(name)):
        hint = ": try numpy.load" if head.startswith((_SIGNATURE, b"\x93NUMPY")) else ": for raw bytes, use pk.memmap"
        raise BadFile(f"is not a packedarray file, or its start is damaged{hint}")
    if len(name) < len(MANIFEST):
        raise BadFile(f"is truncated: it has only {len(head)} bytes; copy it again")


def read_tail(file: io.BufferedReader, member: Member, out: Any) -> None:
    """Fill a buffer of bytes with the end of a member, and check the whole member's checksum."""
    file.seek(member.start)
    checksum, tail = 0, memoryview(out)
    for block in itertools.chain(_throwaway(member.size - len(tail)), _blocks(tail)):
        if file.readinto(block) != len(block):
            raise BadFile("was truncated while it was being read")
        checksum = zlib.crc32(block, checksum)
    if checksum != member.checksum:
        raise damaged(f"the checksum of {member.name!r} is {checksum:08x}, and should be {member.checksum:08x}")


def _blocks(buffer: memoryview) -> Iterator[memoryview]:
    return (buffer[start : start + BLOCK_BYTES] for start in range(0, len(buffer), BLOCK_BYTES))


def _throwaway(size: int) -> Iterator[memoryview]:
    return (memoryview(bytearray(min(BLOCK_BYTES, size - start))) for start in range(0, size, BLOCK_BYTES))


def scratch_file() -> Any:
    """A temporary file, which stays in memory while it is small."""
    import tempfile

    return tempfile.SpooledTemporaryFile(2 * BLOCK_BYTES)
