"""Messages as bytes: JSON for any language, MessagePack for arrays. Decoding yields plain data only."""

from __future__ import annotations

import base64
import functools
import json
import math
import struct
from typing import Any

import msgpack  # type: ignore[import-untyped]
import numpy as np

from ..values.space_codec import restore_key
from ..values.walker import InfoWalker, Path

# Never msgpack.Packer, Unpacker or unpackb: RLlib calls msgpack_numpy.patch() for some checkpoints, which replaces
# those for the whole process with ones that write arrays differently, and that unpickle what they read.
try:
    from msgpack._cmsgpack import Packer, Unpacker, unpackb  # type: ignore[import-untyped]
except ImportError:
    from msgpack.fallback import Packer, Unpacker, unpackb  # type: ignore[import-untyped]

VERSION = 1

MAX_MESSAGE_BYTES = 32 * 2**20
MAX_VALUES = 250_000
MAX_DEPTH = 32
MAX_DIMENSIONS = 6
MAX_NAME = 200  # Characters in the id of an episode or an agent.
MAX_ID_PARTS = 8
AGENT_IDS = f"An agent's id is a number, 1 to {MAX_NAME} printable characters, or a tuple of up to {MAX_ID_PARTS} such."

Message = dict[str, Any]

_ARRAY = 1  # MessagePack's extension type for an array.
_CODES = ("b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
_BY_CODE = {code.encode(): np.dtype(f"<{code}") for code in _CODES}
_DTYPES = {dtype.name: dtype for dtype in _BY_CODE.values()}
# The first bytes with which MessagePack begins a list, and a map.
_ARRAY_HEADERS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])
_MAP_HEADERS = frozenset([*range(0x80, 0x90), 0xDE, 0xDF])
_HARMLESS_BYTES = 4096  # Whatever so short a frame declares, building it takes little memory.
_BYTES_PER_VALUE = 64  # About what Python needs for one.

_TOO_DEEP = f"The message is nested more than {MAX_DEPTH} deep. Flatten it."
_TOO_MANY = f"The message holds more than {MAX_VALUES:,} values. Send large data as arrays, which count as one."


class WireError(ValueError):
    """The other end broke the protocol, and the connection cannot go on."""


def decode(data: bytes, binary: bool) -> list[Message]:
    """The messages of one frame, which holds one or a list of them."""
    try:
        value = _from_msgpack(data) if binary else _from_json(data)
    except WireError:
        raise
    except (RecursionError, msgpack.StackError):
        raise WireError(_TOO_DEEP) from None
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        if binary and _looks_like_a_pickle(data):
            raise WireError("The message is a pickle, which is never read. Send JSON or MessagePack.") from None
        detail = ascii(str(error)[:100] or type(error).__name__)
        raise WireError(f"The message is not valid {'MessagePack' if binary else 'JSON'}: {detail}.") from None
    messages = value if type(value) is list else [value]
    for message in messages:
        if type(message) is not dict or type(message.get("type")) is not str:
            raise WireError('A message must be an object with a "type", such as {"type": "beat"}.')
    return messages


def weigh(message: Message, size: int) -> int:
    """The memory that a decoded message of ``size`` bytes takes. Raises if it is too deep, or holds too much."""
    count = 0
    level: list[Any] = [message]
    for _ in range(MAX_DEPTH):
        values = [value for part in level for value in (part.values() if type(part) is dict else part)]
        count += len(values)
        if count > MAX_VALUES:
            raise WireError(_TOO_MANY)
        level = [value for value in values if isinstance(value, (dict, list, tuple))]
        if not level:
            return size + _BYTES_PER_VALUE * count
    raise WireError(_TOO_DEEP)


class Encoder:
    """Writes MessagePack if ``binary``, and otherwise JSON. Not thread-safe."""

    def __init__(self, binary: bool) -> None:
        self.binary = binary
        self._packer = Packer(default=_for_msgpack, unicode_errors="backslashreplace")
        self._json = json.JSONEncoder(default=_for_json, allow_nan=False, separators=(",", ":"))

    def encode(self, message: Message) -> bytes:
        return self._packer.pack(message) if self.binary else self._json.encode(message).encode()

    def join(self, encoded: list[bytes]) -> bytes:
        """One frame for several messages."""
        if len(encoded) == 1:
            return encoded[0]
        if self.binary:
            return b"".join([self._packer.pack_array_header(len(encoded)), *encoded])
        return b"[" + b",".join(encoded) + b"]"


def is_name(value: object) -> bool:
    """Whether text from the other end can stand in a log line or a metric's key as it is."""
    return type(value) is str and 0 < len(value) <= MAX_NAME and value.isprintable()


def is_agent_id(value: object) -> bool:
    """For a key as it was decoded."""
    if type(value) is tuple:
        return len(value) <= MAX_ID_PARTS and all(type(part) is not tuple and is_agent_id(part) for part in value)
    return type(value) in (int, bool) or (type(value) is float and math.isfinite(value)) or is_name(value)


def whole_number(value: object) -> int | None:
    """``value`` as an integer, or None if it is none. Some languages write every number as 1.0."""
    if type(value) is float and value.is_integer():
        return int(value)
    return value if type(value) is int else None


def without_nulls(fields: dict[Any, Any]) -> dict[Any, Any]:
    """A field that is null means the same as one that is left out: many JSON libraries write every field."""
    return {key: value for key, value in fields.items() if value is not None}


class _PlainData(InfoWalker):
    unchanged = frozenset({type(None), bool, str, bytes, float})
    deepest = MAX_DEPTH - 4  # The message and its fields take the rest.

    def leaf(self, value: Any, path: Path, within: tuple[int, ...]) -> Any:
        if isinstance(value, np.generic) and value.dtype.name in _DTYPES:
            return value.item()
        if isinstance(value, (type(None), str, bytes, float)):
            return value
        if isinstance(value, int):
            return value if -(2**63) <= value < 2**64 else str(value)
        if isinstance(value, np.ndarray) and value.dtype.name in _DTYPES and value.ndim <= MAX_DIMENSIONS:
            return value
        return repr(value)

    def key(self, key: Any, path: Path, within: tuple[int, ...]) -> Any:
        return self.leaf(key, path, within)


#: Gives a value as data that the wire carries. What has no such form goes as its ``repr``.
plain = _PlainData().walk


def _looks_like_a_pickle(data: bytes) -> bool:
    return len(data) > 2 and data.startswith(b"\x80") and data.endswith(b".")


def _from_json(data: bytes) -> Any:
    # Counted first, since the parser has no limit: each "[]," costs it twenty times its size.
    if _count_separators(data) > MAX_VALUES and _count_separators(_outside_strings(data)) > MAX_VALUES:
        raise WireError(_TOO_MANY)
    return _JSON.decode(data.decode())


def _count_separators(data: bytes) -> int:
    """In JSON, one of these comes before each value but the outermost."""
    return data.count(b",") + data.count(b"[") + data.count(b"{")


def _outside_strings(data: bytes) -> bytes:
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 4 * MAX_VALUES:  # Two for a value, and two for its key.
        raise WireError(_TOO_MANY)
    return b"".join(unescaped.split(b'"')[::2])


def _json_object(value: dict[str, Any]) -> Any:
    if "$array" not in value:
        return value
    name, shape, text = value["$array"], value.get("shape"), value.get("base64")
    if type(shape) is not list or type(text) is not str or any(whole_number(n) is None for n in shape):
        raise WireError('An array must be {"$array": "uint8", "shape": [2, 3], "base64": "..."}.')
    return _array(_DTYPES.get(name), tuple(map(int, shape)), base64.b64decode(text, validate=True), offset=0)


_JSON = json.JSONDecoder(object_hook=_json_object)


def _from_msgpack(data: bytes) -> Any:
    if len(data) > _HARMLESS_BYTES:
        _count_values(data)
    try:
        return unpackb(data, ext_hook=_extension, strict_map_key=False, timestamp=1)
    except TypeError:  # A key was a tuple, and came as a list. That is rare, and the hook would slow every message.
        return unpackb(data, ext_hook=_extension, strict_map_key=False, timestamp=1, object_pairs_hook=_with_tuple_keys)


def _with_tuple_keys(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    return {restore_key(key): value for key, value in pairs}


def _count_values(data: bytes) -> None:
    """Walk the frame without building it: the decoder would make room for whatever its headers declare."""
    unpacker = Unpacker(max_buffer_size=len(data))
    unpacker.feed(data)
    unread = 1  # Keys and values that the headers so far have declared.
    values = 0
    while unread:
        unread -= 1
        position = unpacker.tell()
        first = data[position] if position < len(data) else None
        if first in _ARRAY_HEADERS:
            length = unpacker.read_array_header()
            unread += length
            values += length
        elif first in _MAP_HEADERS:
            length = unpacker.read_map_header()
            unread += 2 * length
            values += length
        else:
            unpacker.skip()
        if values > MAX_VALUES:
            raise WireError(_TOO_MANY)


def _extension(code: int, data: bytes) -> Any:
    if code != _ARRAY or len(data) < 3 or len(data) < 3 + 4 * data[2]:
        raise WireError("The only extension type is 1, an array: its type's code, its shape, then its data.")
    dimensions = data[2]
    shape = struct.unpack_from(f"<{dimensions}I", data, 3)
    return _array(_BY_CODE.get(data[:2]), shape, data, offset=3 + 4 * dimensions)


def _array(dtype: np.dtype[Any] | None, shape: tuple[int, ...], data: bytes, offset: int) -> Any:
    if dtype is None:
        raise WireError(f"An array's type must be one of {', '.join(_DTYPES)}.")
    if len(shape) > MAX_DIMENSIONS:
        raise WireError(f"An array may have {MAX_DIMENSIONS} dimensions at most.")
    if not all(0 <= n <= MAX_MESSAGE_BYTES for n in shape) or math.prod(shape) * dtype.itemsize != len(data) - offset:
        raise WireError(f"An array's shape does not fit its {len(data) - offset} bytes of {dtype.name}.")
    if dtype.kind == "b":  # NumPy assumes that each is 0 or 1.
        return np.ndarray(shape, np.uint8, data, offset).astype(bool)
    return np.ndarray(shape, dtype, data, offset)


@functools.lru_cache(maxsize=256)
def _array_header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> tuple[bytes, np.dtype[Any]]:
    if dtype.name not in _DTYPES or len(shape) > MAX_DIMENSIONS:
        raise TypeError(f"an array of {dtype} with {len(shape)} dimensions cannot be sent")
    header = f"{dtype.kind}{dtype.itemsize}".encode() + struct.pack(f"<B{len(shape)}I", len(shape), *shape)
    return header, _DTYPES[dtype.name]


def _for_msgpack(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        header, dtype = _array_header(value.dtype, value.shape)
        return msgpack.ExtType(_ARRAY, header + value.astype(dtype, copy=False).tobytes())
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"a {type(value).__name__} cannot be sent")


def _for_json(value: Any) -> Any:
    if isinstance(value, (np.ndarray, np.generic)):
        finite = np.isfinite(value)
        if finite.all():
            return value.tolist()
        return np.where(finite, np.asarray(value, object), np.array(None)).tolist()  # JSON has no NaN or infinity.
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    raise TypeError(f"a {type(value).__name__} cannot be sent")
