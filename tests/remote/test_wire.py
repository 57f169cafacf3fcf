import base64
import json
import pickle
import subprocess
import sys
import tracemalloc

import msgpack
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy

from safe_external_env.remote import wire
from safe_external_env.values import space_codec
from testkit.fuzz import fuzz

seeded = settings(derandomize=True, max_examples=100, deadline=None, database=None)
dtypes = st.sampled_from(["?", "u1", "i2", ">i4", "u8", "f2", "f4", ">f8"])
arrays = st_numpy.arrays(dtypes, st_numpy.array_shapes(min_dims=0, min_side=0, max_side=3))
scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.text(max_size=5)


def nested(leaves, keys):
    return st.recursive(leaves, lambda v: st.lists(v, max_size=3) | st.dictionaries(keys, v, max_size=3), max_leaves=8)


def read(data, binary):
    messages = wire.decode(data, binary)
    for message in messages:
        wire.weigh(message, len(data))
    return messages


def there_and_back(value, binary=True):
    return read(wire.Encoder(binary).encode({"type": "x", "value": value}), binary)[0]["value"]


@seeded
@given(nested(scalars | st.floats() | st.binary(max_size=5) | arrays, st.text(max_size=3) | st.integers(0, 9)))
def test_messagepack_gives_back_what_was_sent(value):
    np.testing.assert_equal(there_and_back(value), value)


@seeded
@given(nested(scalars | st.floats(allow_nan=False, allow_infinity=False), st.text(max_size=3)))
def test_json_gives_back_what_was_sent(value):
    assert there_and_back(value, binary=False) == value


@seeded
@given(arrays)
def test_an_array_keeps_its_shape_and_type_in_both_formats(array):
    data = base64.b64encode(array.astype(array.dtype.newbyteorder("<")).tobytes()).decode()
    in_json = there_and_back({"$array": array.dtype.name, "shape": array.shape, "base64": data}, binary=False)
    for back in (there_and_back(array.T).T, in_json):
        assert (back.shape, back.dtype.name) == (array.shape, array.dtype.name)
        np.testing.assert_array_equal(back, array)


STEP = {
    "type": "log_action",
    "episode": "é",
    "observation": {"a": np.float32([[1.5, -2]]), 7: [np.int64(3), True, None]},
    "action": np.array([True, False]),
    "reward": 0.5,
    "info": {"b": b"\x00\xff"},
}
# That step and a beat. Clients in other languages depend on these bytes.
IN_MESSAGEPACK = (
    b"\x92\x86\xa4type\xaalog_action\xa7episode\xa2\xc3\xa9\xabobservation\x82\xa1a\xc7\x13\x01f4\x02\x01\x00\x00\x00"
    b"\x02\x00\x00\x00\x00\x00\xc0?\x00\x00\x00\xc0\x07\x93\x03\xc3\xc0\xa6action\xc7\t\x01b1\x01\x02\x00\x00\x00\x01"
    b"\x00\xa6reward\xcb?\xe0\x00\x00\x00\x00\x00\x00\xa4info\x81\xa1b\xc4\x02\x00\xff\x81\xa4type\xa4beat"
)
IN_JSON = (
    b'[{"type":"log_action","episode":"\\u00e9","observation":{"a":[[1.5,-2.0]],"7":[3,true,null]},'
    b'"action":[true,false],"reward":0.5,"info":{"b":"AP8="}},{"type":"beat"}]'
)


@pytest.mark.parametrize(("binary", "frame"), [(True, IN_MESSAGEPACK), (False, IN_JSON)], ids=["MessagePack", "JSON"])
def test_the_bytes_of_version_1_do_not_change(binary, frame):
    encoder = wire.Encoder(binary)
    assert encoder.join([encoder.encode(STEP), encoder.encode({"type": "beat"})]) == frame
    assert encoder.join([encoder.encode(message) for message in read(frame, binary)]) == frame


def test_damaged_frames_are_read_or_refused_and_nothing_else():
    accepted, refused, _ = fuzz(seed=0, frames=3000)
    assert accepted > 100 and refused > 1000


def test_a_1080p_frame_fits_even_in_floats():
    frame = np.ones((1080, 1920, 3), np.float32)
    data = wire.Encoder(True).encode({"type": "x", "value": frame})
    assert len(data) < wire.MAX_MESSAGE_BYTES
    assert (read(data, True)[0]["value"] == frame).all()


@pytest.mark.parametrize("binary", [True, False])
def test_the_bound_on_depth_is_exact(binary):
    value = json.loads("[" * (wire.MAX_DEPTH - 1) + "]" * (wire.MAX_DEPTH - 1))
    assert there_and_back(value, binary) == value
    pytest.raises(wire.WireError, there_and_back, [value], binary).match("nested more than 32")


@pytest.mark.parametrize("text", [",", '",[{', '\\",'])
def test_what_is_inside_a_json_string_is_not_counted_as_values(text):
    assert there_and_back([text * 260_000, "\\", text], binary=False) == [text * 260_000, "\\", text]


def test_a_shape_in_json_may_be_written_in_floats():
    assert there_and_back({"$array": "uint8", "shape": [2.0], "base64": "Bwk="}, binary=False).tolist() == [7, 9]


PATCHED = """
import pickle, sys
sys.modules["ray"] = None
import msgpack, msgpack_numpy, numpy

field = {b"nd": True, b"kind": b"O", b"data": pickle.dumps(range(3))}
frames = [msgpack.packb({"type": "hello", "field": field, "padding": "x" * size}) for size in (0, 10_000)]
if sys.argv[1] == "after":
    from safe_external_env.remote import wire
msgpack_numpy.patch()
from safe_external_env.remote import wire

assert msgpack.unpackb(frames[0])["field"] == range(3), "the patch no longer unpickles, so this test shows nothing"
assert [wire.decode(frame, True)[0]["field"] for frame in frames] == [field, field]
print(wire.Encoder(True).encode({"type": "x", "value": numpy.uint8([7, 9])}).hex())
"""


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_patched_msgpack_neither_unpickles_nor_changes_the_format(when):
    pytest.importorskip("msgpack_numpy")
    child = subprocess.run([sys.executable, "-c", PATCHED, when], capture_output=True, text=True, timeout=60)
    assert child.returncode == 0, child.stderr
    assert bytes.fromhex(child.stdout) == extension(b"u1\x01\x02\x00\x00\x00\x07\x09")


def extension(data, code=1):
    return msgpack.packb({"type": "x", "value": msgpack.ExtType(code, data)})


REFUSED = {
    "pickle": (pickle.dumps({"type": "hello"}), True, "a pickle"),
    "pickle as text": (pickle.dumps({"type": "hello"}, 0), False, "not valid JSON"),
    "empty": (b"", True, "not valid MessagePack"),
    "no type": (b"[1]", False, 'with a "type"'),
    "deep JSON": (b"[" * 200_000, False, "nested"),
    "deep MessagePack": (b"\x91" * 200_000 + b"\x00", True, "nested"),
    "wide JSON": (b"[" + b"[]," * 5_000_000 + b"0]", False, "250,000 values"),
    "wide JSON after escapes": (b'["\\\\",' + b"0," * 300_000 + b'"\\""]', False, "250,000 values"),
    "many strings": (b"[" + b'"",' * 5_000_000 + b"0]", False, "250,000 values"),
    "wide MessagePack": (b"\xdd\x00\x80\x00\x00" + b"\x90" * 2**23, True, "250,000 values"),
    "lengths that lie": (b"\xdd\x00\x03\x00\x00" * 1000 + bytes(200_000), True, "250,000 values"),
    "a shape that lies": (extension(b"f8\x02" + b"\xff\xff\xff\x00" * 2), True, "does not fit"),
    "objects": (extension(b"O8\x00" + bytes(8)), True, "type must be one of"),
    "dimensions": (extension(b"u1\x07" + b"\x01\x00\x00\x00" * 7 + b"\x00"), True, "6 dimensions"),
    "another extension": (extension(b"u1\x00\x00", code=2), True, "only extension type"),
    "a map as a key": (b"\x81\x80\x00", True, "not valid MessagePack"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_frame_is_refused_in_little_memory(case):
    data, binary, words = REFUSED[case]
    tracemalloc.start()
    try:
        pytest.raises(wire.WireError, read, data, binary).match(words)
        assert tracemalloc.get_traced_memory()[1] < 2 * len(data) + 2**21
    finally:
        tracemalloc.stop()


def test_any_info_can_be_made_plain():
    loop = []
    loop.append(loop)
    info = {(1, 2): {3}, np.int64(4): np.float32(0.5), "big": 2**100, "object": range(2), "loop": loop}
    back = there_and_back({"agent": wire.plain(info)})["agent"]
    assert back.pop("loop") == ["..."]
    assert back == {"(1, 2)": [3], 4: 0.5, "big": str(2**100), "object": "range(0, 2)"}


SPACES = [
    spaces.Box(-np.inf, np.inf, (2, 3)),
    spaces.Box(np.float32([0, -np.inf]), np.float32([1, 2])),
    spaces.Box(0, 255, (1080, 1920, 3), np.uint8),
    spaces.Discrete(3, start=-1),
    spaces.Discrete(3),
    spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(4)]),
    spaces.Dict({"b": spaces.Discrete(2), "a": spaces.Box(0, 1, ())}),
    {0: spaces.Discrete(2), "two": spaces.Discrete(3)},
]


@pytest.mark.parametrize("space", SPACES, ids=lambda space: type(space).__name__)
def test_a_space_is_rebuilt_from_a_short_description(space):
    description = there_and_back(space_codec.describe(space))
    assert space_codec.build(description) == space
    assert [other for other in SPACES if space_codec.same(description, space_codec.describe(other))] == [space]
    assert len(wire.Encoder(False).encode(space_codec.describe(space))) < 300
