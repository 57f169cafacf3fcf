"""What is left of a recording after a kill, a cut or damage."""

import io
import random
import re
import struct

import pytest
from mcap.records import Message
from mcap.stream_reader import StreamReader

from safe_external_env import load_recording
from testkit.envs import MultiRig, Rig, eventually, obs
from testkit.recording import assert_driven, kill_and_read

from .support import drive, recording, steps_in


@pytest.mark.parametrize("pause", [0.01, pytest.param(0, marks=pytest.mark.slow)], ids=["paced", "flat out"])
def test_sigkill_takes_less_than_the_last_second(tmp_path, pause):
    steps, oldest_lost = kill_and_read(tmp_path, random.uniform(1.1, 1.4), pause)
    assert steps > 0
    assert oldest_lost < 1


@pytest.fixture
def whole(tmp_path, quick_writes):
    """The path and bytes of a file of several writes, with two episodes of 6 steps."""
    with recording(tmp_path) as env:
        names = [env.start_episode(name) for name in "ab"]
        for first in (0, 2, 4):
            for name in names:
                drive(env, name, 2, first)
            eventually(lambda: steps_in(tmp_path) == 2 * first + 4)  # noqa: B023
        for name in names:
            env.end_episode(name, obs(6))
    (path,) = tmp_path.iterdir()
    return path, path.read_bytes()


def messages_that_mcap_finds(data, containing=b""):
    count = 0
    try:
        for record in StreamReader(io.BytesIO(data), validate_crcs=True).records:
            count += isinstance(record, Message) and containing in record.data
    except Exception:
        pass  # It has come to the cut.
    return count


@pytest.mark.parametrize("stride", [97, pytest.param(1, marks=pytest.mark.long)])
def test_a_file_cut_at_any_byte_gives_all_that_is_whole(whole, stride):
    path, data = whole
    totals = set()
    for size in range(len(data), -1, -stride):
        path.write_bytes(data[:size])
        recorded = load_recording(path)
        episodes = list(recorded)
        for episode in episodes:
            assert_driven(episode, whole_last_step=episode.outcome is not None)
            assert episode.step_numbers.tolist() == list(range(6 if episode.outcome else len(episode)))
        if episodes:
            assert len(recorded.at(episodes[0].began)) == len(episodes[0])
        totals.add(sum(map(len, episodes)))
        assert sum(map(len, episodes)) == messages_that_mcap_finds(data[:size], b'"action"'), size
    assert totals >= {0, 4, 8, 12}


def test_zeros_in_place_of_the_end_are_as_a_cut(whole):
    path, data = whole
    totals = set()
    for size in range(0, len(data), 53):
        path.write_bytes(data[:size].ljust(len(data), b"\0"))
        totals.add(steps_in(path.parent))
    assert totals >= {0, 4, 8, 12}


def test_a_damaged_chunk_is_skipped_with_a_warning(whole, caplog):
    path, data = whole
    chunks = [record for record in StreamReader(io.BytesIO(data), emit_chunks=True).records if hasattr(record, "data")]
    middle = chunks[2].data
    path.write_bytes(data.replace(middle, middle[:-20] + bytes(20)))
    episodes = list(load_recording(path))
    assert f"damaged part of {str(path)!r}" in caplog.text
    assert [len(episode) + episode.missing_steps for episode in episodes] == [6, 6]
    assert 0 < sum(map(len, episodes)) < 12


def record_in_stages(folder, env, stages):
    """Each stage is a function whose calls are written before the next begins, and so have a chunk of their own."""

    def written():
        return sum(messages_that_mcap_finds(path.read_bytes(), b'"step"') for path in folder.iterdir())

    env.start_episode("e")
    eventually(lambda: list(load_recording(folder)))
    for stage in stages:
        before = written()
        stage()
        eventually(lambda: written() > before)  # noqa: B023
    env.end_episode("e", None)
    env.close()


@pytest.fixture
def late_rewards(tmp_path, quick_writes):
    """Three steps, each with a reward of 100 that was written apart from its action."""

    def record():
        env = Rig(record=tmp_path)
        step = [lambda: env.log_action("e", obs(0), 0), lambda: env.log_returns("e", 100)]
        record_in_stages(tmp_path, env, step * 3)

    return record


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)])
def test_whatever_byte_is_damaged_no_step_is_wrong_and_an_error_names_the_file(tmp_path, late_rewards, stride):
    late_rewards()
    (path,) = tmp_path.iterdir()
    data, lengths = path.read_bytes(), set()
    chunks = [match.start() - 37 for match in re.finditer(b"\x04\0\0\0zstd", data)]
    types_and_lengths = [start + offset for start in chunks for offset in (0, 1, 2, 8)]
    for position in [*types_and_lengths, *range(0, len(data), stride)]:
        flipped = data[position] ^ (1 << position % 8)
        path.write_bytes(data[:position] + bytes([flipped]) + data[position + 1 :])
        try:
            episodes = list(load_recording(tmp_path))
        except ValueError as error:
            assert path.name in str(error) and position < chunks[0]
            continue
        (episode,) = episodes
        if episode.outcome is not None:
            assert episode.rewards.tolist() == [100] * (3 - episode.missing_steps), position
            lengths.add(len(episode))
    assert lengths == {1, 2, 3}  # Damage to an observation also leaves the reward before it in doubt.


def test_a_damaged_length_in_the_header_does_not_make_the_file_look_empty(whole):
    path, data = whole
    metadata = data.index(b"\x11\0\0\0safe_external_env") - 9
    for record in (8, metadata):
        past_the_data = struct.pack("<Q", len(data) - record - 20)
        path.write_bytes(data[: record + 1] + past_the_data + data[record + 9 :])
        pytest.raises(ValueError, load_recording, path.parent).match(path.name)


def test_a_reward_in_a_file_that_is_gone_makes_its_step_missing(tmp_path, late_rewards, small_files):
    late_rewards()
    (with_reward,) = (path for path in tmp_path.iterdir() if path.name.endswith("_0003.mcap"))
    before = load_recording(tmp_path)
    with_reward.unlink()
    for (episode,) in (before, load_recording(tmp_path)):
        assert (episode.step_numbers.tolist(), episode.missing_steps) == ([1, 2], 1)
        assert episode.rewards.tolist() == [100, 100]


def test_a_step_that_was_lost_takes_with_it_the_step_of_another_agent_whose_reward_it_held(tmp_path):
    class Unreadable(list):
        def __iter__(self):
            raise RuntimeError("the sensor is gone")

        def __deepcopy__(self, memo):
            return self

    with MultiRig(record=tmp_path) as env:
        env.start_episode("e")
        for turn, (agent, other) in enumerate(["ab", "ba", "ab", "ba"]):
            env.log_action("e", {agent: obs(turn)}, {agent: 0})
            env.log_returns("e", {other: 100}, {agent: {"reading": Unreadable()}} if turn == 1 else None)
    (episode,) = load_recording(tmp_path)
    assert (episode.agents["a"].rewards.tolist(), episode.missing_steps) == ([100], 2)
