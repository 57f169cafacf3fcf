"""A policy file's bytes: an ONNX model, with three entries of metadata in front.

They are read from Protocol Buffers' wire format, so that the device needs no ``onnx`` package, and so that ONNX
Runtime never sees a model that would make it open another file.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from ..errors import InvalidPolicyError

# The newest. It has the layout of version 1, whose readers do not squash a best action, clip to a Box, or keep starts.
FORMAT = 2
_KEYS = tuple(f"safe_external_env.{name}".encode() for name in ("format", "sha256", "policy"))

# The numbers of fields in onnx.proto.
_METADATA = 14  # Of a model. Each entry has a key and a value.
_KEY, _VALUE = 1, 2
_EXTERNAL_DATA, _DATA_LOCATION = 13, 14  # Of a tensor. Location 0 is inside the file.
_DOMAIN = 7  # Of a node: whose operator it is.

# Protocol Buffers' wire types, which are the lowest three bits of a field's tag.
_VARINT, _FIXED_64, _WITH_LENGTH, _FIXED_32 = 0, 1, 2, 5

_REMEDY = "Copy it again, or export it again."

# For each message of onnx.proto that can lead to a tensor or an operator, the fields that do.
_NESTED: dict[str, dict[int, str]] = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {},
}


def pack(description: dict[str, Any], model: bytes, version: int = 1) -> bytes:
    """``version`` is the oldest whose readers give the right actions. Older ones refuse the file."""
    text = json.dumps(description, allow_nan=False, separators=(",", ":")).encode()
    values = (b"%d" % version, _digest(text, model), text)
    entries = [_field(_METADATA, _field(_KEY, key) + _field(_VALUE, value)) for key, value in zip(_KEYS, values)]
    return b"".join([*entries, model])  # A reader takes messages that follow each other for one message.


def unpack(data: bytes, name: str) -> tuple[bytes, bytes]:
    """The description's JSON, and the model. ``name`` is what errors call the data."""
    ours: dict[bytes, bytes] = {}
    rest = []
    whole = True
    try:
        for number, value, span in _fields(memoryview(data)):
            entry = {field: bytes(content) for field, content, _ in _fields(value)} if number == _METADATA else {}
            if entry.get(_KEY) in _KEYS:
                ours[entry[_KEY]] = entry.get(_VALUE, b"")
            else:
                rest.append(span)
    except ValueError:
        whole = False
    version, digest, text = (ours.get(key, b"") for key in _KEYS)
    if not version and whole and rest:
        raise InvalidPolicyError(
            f"{name} was not written by export_policy. If it is an ONNX model, it does not say how to prepare "
            "observations or scale actions. Export the algorithm or its checkpoint with export_policy."
        )
    if not version:
        raise InvalidPolicyError(f"{name} is not a policy file, or is cut short. {_REMEDY}")
    if version.isdigit() and len(version) < 10 and int(version) > FORMAT:
        raise InvalidPolicyError(
            f"{name} has format version {int(version)}, and this release reads up to {FORMAT}. "
            "Upgrade safe_external_env on this machine."
        )
    model = b"".join(rest)
    try:
        reaches_outside = whole and _reaches_outside(memoryview(model), "model")
    except (ValueError, RecursionError):
        whole = reaches_outside = False
    if reaches_outside:
        raise InvalidPolicyError(
            f"{name} refers to other files, or has operators from outside standard ONNX, which could. "
            "A policy is one file. Export it again with export_policy, and do not convert it."
        )
    known = version in [b"%d" % number for number in range(1, FORMAT + 1)]
    if not (whole and known) or digest != _digest(text, model):
        raise InvalidPolicyError(f"{name} is cut short or was changed: its checksum does not match. {_REMEDY}")
    return text, model


def _reaches_outside(message: memoryview, kind: str) -> bool:
    for number, value, _ in _fields(message):
        if kind == "tensor" and (number == _EXTERNAL_DATA or (number == _DATA_LOCATION and _varint(value, 0)[0] != 0)):
            return True
        if kind == "node" and number == _DOMAIN and bytes(value) not in (b"", b"ai.onnx"):
            return True
        if number in _NESTED[kind] and _reaches_outside(value, _NESTED[kind][number]):
            return True
    return False


def _digest(text: bytes, model: bytes) -> bytes:
    digest = hashlib.sha256(text)
    digest.update(model)
    return digest.hexdigest().encode()


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Each field's number, its value's bytes, and all its bytes."""
    end = 0
    while end < len(message):
        began = end
        tag, start = _varint(message, began)
        number, wire_type = divmod(tag, 8)
        if wire_type == _VARINT:
            end = _varint(message, start)[1]
        elif wire_type == _WITH_LENGTH:
            length, start = _varint(message, start)
            end = start + length
        elif wire_type == _FIXED_64:
            end = start + 8
        elif wire_type == _FIXED_32:
            end = start + 4
        else:
            raise ValueError("unknown wire type")
        if end > len(message) or not 0 < number < 2**29:
            raise ValueError("broken field")
        yield number, message[start:end], message[began:end]


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    """The number that begins at ``at``, and where it ends. A byte holds seven bits, and its top bit if more follow."""
    number = 0
    for count, byte in enumerate(message[at : at + 10]):
        number |= (byte & 127) << (7 * count)
        if byte < 128:
            return number, at + count + 1
    raise ValueError("broken number")


def _field(number: int, value: bytes) -> bytes:
    """The encoding of a field that holds bytes. ``number`` is below 16, so that its tag is one byte."""
    head = [number * 8 + _WITH_LENGTH]
    length = len(value)
    while length > 127:
        head.append((length & 127) | 128)
        length >>= 7
    return bytes([*head, length]) + value
