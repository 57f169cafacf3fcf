"""Damaged frames for the decoder, which may only read or refuse them."""

import pickle
import random
import time

import numpy as np

from safe_external_env.remote import wire

_INSERTS = [
    *(b"[", b"{", b'"', b"\\ud800", b"1e999", b"NaN", b"-", b"9" * 5000, b'{"$array":', b'"shape":[-1,0]', b"null"),
    *(b"\x91", b"\x81", b"\xdd\x00\x03\x00\x00", b"\xdf\xff\xff\xff\xff", b"\xc7\x03\x01f4\x09", b"\xd6\xff", b"\xc1"),
]


def seeds():
    arrays = [np.zeros(shape, dtype) for shape in [(), (0,), (2, 3), (40, 40)] for dtype in ("?", "u1", "f4", "i8")]
    messages = [
        {"type": "get_action", "episode": "e", "observation": {"a": [array, 1.5], 3: None}, "info": {"x": "y"}}
        for array in arrays
    ]
    frames = [(b'{"type":"end","observation":{"$array":"int16","shape":[1,3],"base64":"AAABAAIA"}}', False)]
    for encoder in map(wire.Encoder, (True, False)):
        encoded = [encoder.encode(message) for message in messages]
        frames += [(data, encoder.binary) for data in [*encoded, encoder.join(encoded[:5])]]
    return [*frames, (pickle.dumps(messages[0]), True)]


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at = rng.randrange(min(len(data), rng.choice([100, 10**9])) + 1)
        insert = rng.choice([b"", rng.randbytes(1), data[at : at + 20], rng.choice(_INSERTS)])
        data[at : at + rng.choice([0, 1, 1, 4, len(data)])] = insert * rng.choice([1] * 20 + [40, 2000])
    return bytes(data[: wire.MAX_MESSAGE_BYTES])


def fuzz(seed, frames=None, seconds=None):
    """Returns the frames read, those refused, and the most processor time that one took."""
    rng, originals, began = random.Random(seed), seeds(), time.monotonic()
    read = refused = slowest = 0
    while read + refused != frames and (seconds is None or time.monotonic() - began < seconds):
        data, binary = rng.choice(originals)
        data, before = damaged(data, rng), time.thread_time()
        try:
            for message in wire.decode(data, binary):
                wire.weigh(message, len(data))
            read += 1
        except wire.WireError as error:
            assert str(error).isprintable() and len(str(error)) < 1200, error
            refused += 1
        slowest = max(slowest, time.thread_time() - before)
    return read, refused, slowest
