"""The bytes of a text file, unpacked as its ending says, in chunks of whole lines."""

import io
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.kernel import kernel

Stored = io.RawIOBase | io.BytesIO

CHUNK_BYTES = 2**22
_LINE_BYTES = 2**14


def is_packed(path: str) -> bool:
    return ending_of(path) in _UNPACKERS


def ending_of(path: str) -> str:
    return PurePosixPath(path.lower()).suffix


def unpacked(file: Stored, path: str, chunk_bytes: int = CHUNK_BYTES) -> Iterator[bytes]:
    """A whole file. Damage raises `OSError`."""
    if unpack := _UNPACKERS.get(ending_of(path)):
        return unpack(file, chunk_bytes)
    return iter(partial(file.read, chunk_bytes), b"")


def whole_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes, cut after line feeds."""
    waiting: list[bytes] = []
    for chunk in chunks:
        if cut := chunk.rfind(b"\n") + 1:
            yield b"".join([*waiting, chunk[:cut]])
            waiting = []
        waiting.append(chunk[cut:])
    if rest := b"".join(waiting):
        yield rest


def lines_between(file: Stored, start: int, end: int) -> Iterator[bytes]:
    """The lines that begin after byte `start` and no later than `end`; from 0, the first too."""
    first = _next_line(file, start) if start else 0
    while first <= end and (last := _next_line(file, min(first + CHUNK_BYTES, end))) > first:
        file.seek(first)
        yield file.read(last - first) or b""
        first = last


def _next_line(file: Stored, place: int) -> int:
    """Where the first line begins that begins after `place`, or where the file ends."""
    file.seek(place)
    while part := file.read(_LINE_BYTES):
        if (found := part.find(b"\n")) >= 0:
            return place + found + 1
        place += len(part)
    return place


def _by_arrow(codec: str, file: Stored, chunk_bytes: int) -> Iterator[bytes]:
    # Buffered, as Arrow asks for a few kilobytes at a time and each read may be a request.
    stored = pa.BufferedInputStream(pa.PythonFile(_Borrowed(file), "r"), chunk_bytes)
    stream = pa.CompressedInputStream(stored, codec)
    while chunk := stream.read(chunk_bytes):
        yield chunk


class _Borrowed(io.RawIOBase):
    """Arrow closes the file that it is given, but ours is read again after its first lines."""

    def __init__(self, file: Stored) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def read(self, most: int = -1) -> bytes | None:
        return self._file.read(most)


def _deflate(file: Stored, chunk_bytes: int) -> Iterator[bytes]:
    stream = zlib.decompressobj()
    try:
        while chunk := stream.unconsumed_tail or file.read(chunk_bytes):
            yield stream.decompress(chunk, chunk_bytes)
        yield stream.flush()
    except zlib.error as error:
        raise OSError(str(error)) from None
    if not stream.eof or stream.unused_data:
        raise OSError("the compressed stream does not end where the file does")


def _hadoop_blocks(codec: str, file: Stored, chunk_bytes: int) -> Iterator[bytes]:
    """Spark's snappy and lz4. A block gives its unpacked size, then chunks that add up to it."""
    damage = OSError(f"these are not Hadoop's blocks of {codec}, or the last is cut short")

    def length() -> int:
        written = file.read(4) or b""
        if len(written) < 4 or (size := int.from_bytes(written)) >= 2**27:
            raise damage
        return size

    end = file.seek(0, io.SEEK_END)
    file.seek(0)
    while file.tell() < end:
        left = length()
        while left:
            packed = file.read(length()) or b""
            if not 0 < (size := unpacked_size(codec, packed)) <= left:
                raise damage
            left -= size
            yield pa.Codec(codec).decompress(packed, size, asbytes=True)


def unpacked_size(codec: str, packed: bytes) -> int:
    """Of `snappy` or `lz4_raw` data. Arrow must be told it, and pads its result if told more."""
    if codec == "snappy":
        return read_varint(io.BytesIO(packed))
    return _lz4_size(np.frombuffer(packed, np.uint8))


def read_varint(stream: io.BytesIO) -> int:
    """Seven bits a byte, lowest first, as Snappy and Protocol Buffers write numbers."""
    number = shift = 0
    while byte := stream.read(1):
        number, shift = number | (byte[0] & 127) << shift, shift + 7
        if byte[0] < 128:
            break
    return number


@kernel
def _lz4_size(packed: Array) -> int:
    """Each sequence has a count of literal bytes, those bytes, and a match of 4 bytes or more."""
    at = size = 0
    while at < len(packed):
        token = np.int64(packed[at])
        at += 1
        for is_match in (False, True):
            count = token & 15 if is_match else token >> 4
            goes_on = count == 15
            while goes_on and at < len(packed):
                goes_on = packed[at] == 255
                count, at = count + np.int64(packed[at]), at + 1
            size += count + 4 * is_match
            at += 0 if is_match else count + 2
            if at > len(packed):  # the last sequence has no match
                break
    return size


def _lz4(file: Stored, chunk_bytes: int) -> Iterator[bytes]:
    """The `lz4` program writes frames, and Hadoop blocks of its own."""
    is_frame = file.read(4) == b"\x04\x22\x4d\x18"
    file.seek(0)
    if is_frame:
        return _by_arrow("lz4", file, chunk_bytes)
    return _hadoop_blocks("lz4_raw", file, chunk_bytes)


_UNPACKERS: dict[str, Callable[[Stored, int], Iterator[bytes]]] = {
    ".gz": partial(_by_arrow, "gzip"),
    ".bz2": partial(_by_arrow, "bz2"),
    ".zst": partial(_by_arrow, "zstd"),
    ".zstd": partial(_by_arrow, "zstd"),
    ".deflate": _deflate,
    ".snappy": partial(_hadoop_blocks, "snappy"),
    ".lz4": _lz4,
}
