"""A file that another MCAP tool has rewritten holds the same episodes."""

import itertools
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
from mcap.reader import make_reader
from mcap.writer import CompressionType, IndexType, Writer

from safe_external_env import load_recording
from safe_external_env.recording import events
from testkit.envs import obs
from testkit.recording import assert_driven

from .support import drive, recording

LENGTHS = [("long", 40), *((f"e{number}", 5) for number in range(8))]


@pytest.fixture
def original(tmp_path, quick_writes, monkeypatch):
    """One episode beside eight others. Halfway, the machine's clock is set back."""
    starts = itertools.count()
    wall_clock = SimpleNamespace(time_ns=lambda: time.time_ns() - 3600 * 10**9 * (next(starts) > 4))
    monkeypatch.setattr(events, "time", wall_clock)
    with recording(tmp_path / "original") as env:
        env.start_episode("long")
        for number in range(8):
            drive(env, env.start_episode(f"e{number}"), 5)
            drive(env, "long", 5, 5 * number)
            env.end_episode(f"e{number}", obs(5))
        env.end_episode("long", obs(40))
    (path,) = (tmp_path / "original").iterdir()
    return path


def rewrite(sources, target, *, order=list, header_last=False, **options):
    """Its channels get other numbers, after one of the tool's own. ``order`` may sort or filter the messages."""
    writer, channels, headers = Writer(str(target), **options), {}, []
    writer.start()
    writer.add_message(writer.register_channel("/notes", "json", 0), 0, b'{"episode":"a note"}', 0)
    writer.add_metadata("notes", {"by": "a tool"})
    messages = []
    for source in sources:
        with source.open("rb") as file:
            reader = make_reader(file)
            headers += reader.iter_metadata()
            messages += [(channel.topic, message) for _, channel, message in reader.iter_messages(log_time_order=False)]
    for header in () if header_last else headers:
        writer.add_metadata(header.name, header.metadata)
    for topic, message in order(messages):
        if topic not in channels:
            channels[topic] = writer.register_channel(topic, "json", 0)
        writer.add_message(channels[topic], message.log_time, message.data, message.publish_time)
    for header in headers if header_last else ():
        writer.add_metadata(header.name, header.metadata)
    writer.finish()


REWRITES = {
    "one chunk": {},
    "small chunks": {"chunk_size": 700},
    "a chunk for each message": {"chunk_size": 1},
    "lz4": {"chunk_size": 700, "compression": CompressionType.LZ4},
    "not compressed": {"chunk_size": 700, "compression": CompressionType.NONE, "enable_crcs": False},
    "no chunks": {"use_chunking": False},
    "no indexes": {"chunk_size": 700, "index_types": IndexType.NONE, "use_statistics": False},
    "header last": {"chunk_size": 700, "header_last": True},
    "by time": {"chunk_size": 700, "order": lambda messages: sorted(messages, key=lambda pair: pair[1].log_time)},
    "by topic": {"chunk_size": 700, "order": lambda messages: sorted(messages, key=lambda pair: pair[0] != "/steps")},
}


def assert_whole(path):
    recorded = load_recording(path)
    assert [(episode.id, len(episode)) for episode in recorded] == LENGTHS
    for episode in recorded:
        assert_driven(episode)
        assert (episode.outcome, len(episode.observations)) == ("ended", len(episode) + 1)
        found = recorded.at(episode.began + timedelta(microseconds=1))
        assert (found.id, len(found)) == (episode.id, len(episode))


def test_however_the_messages_are_chunked_alone_or_beside_the_original(original, monkeypatch):
    monkeypatch.setattr("safe_external_env.recording.blocks._LARGEST_RUN", 900)
    for name, options in REWRITES.items():
        copy = original.with_name(f"{name}.mcap")
        rewrite([original], copy, **options)
        assert_whole(copy)
    assert_whole(original.parent)


@pytest.mark.parametrize("name", ["0 is listed first.mcap", "z is listed last.mcap"])
def test_a_larger_copy_with_fewer_messages_does_not_hide_the_original(original, name):
    copy = original.with_name(name)
    rewrite([original], copy, order=lambda messages: messages[:-9], compression=CompressionType.NONE, chunk_size=1)
    assert copy.stat().st_size > original.stat().st_size
    assert_whole(original.parent)


def test_files_that_were_merged_are_refused(original, tmp_path):
    rewrite([original, original], tmp_path / "both.mcap")
    pytest.raises(ValueError, load_recording, tmp_path / "both.mcap").match("both.mcap.*merged")
