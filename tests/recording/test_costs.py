"""Reading takes work and memory in proportion to the job."""

import tracemalloc
from collections import Counter

import numpy as np
import pytest
from gymnasium import spaces

from safe_external_env import cli, load_recording
from safe_external_env.recording import blocks
from testkit.envs import Rig, obs
from testkit.recording import assert_driven

from .support import drive, recording


@pytest.mark.parametrize("most_chunks", [6, 4000], ids=["many files", "one file"])
def test_abandoned_episodes_have_no_block_unpacked_again_and_again(tmp_path, monkeypatch, most_chunks):
    monkeypatch.setattr("safe_external_env.recording.writer._LARGEST_BATCH", 2000)
    monkeypatch.setattr("safe_external_env.recording.output_file.MOST_CHUNKS", most_chunks)
    monkeypatch.setattr("safe_external_env.recording.step_reader.MAX_READ_AHEAD", 20_000)
    with recording(tmp_path) as env:
        for number in range(60):
            drive(env, env.start_episode(f"e{number}"), 20)
            if number % 3:
                env.end_episode(f"e{number}", obs(20))
    unpacked, unpack = Counter(), blocks.unpack

    def counting(stream, block):
        unpacked[stream.name, block.start] += 1
        return unpack(stream, block)

    monkeypatch.setattr(blocks, "unpack", counting)
    episodes = list(load_recording(tmp_path))
    assert [(len(episode), episode.outcome) for episode in episodes] == [(20, "aborted"), *[(20, "ended")] * 2] * 20
    for episode in episodes:
        assert_driven(episode)
    assert len(unpacked) > 50 and max(unpacked.values()) <= 4


def test_show_keeps_no_frames_in_memory(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("safe_external_env.recording.writer._LARGEST_BATCH", 1)
    frame = np.zeros((120, 160, 3), np.uint8)
    seen = spaces.Dict(camera=spaces.Box(0, 255, frame.shape, np.uint8), gear=spaces.Discrete(4))
    with Rig(observations=seen, record=tmp_path) as env:
        env.start_episode("e")
        for _ in range(300):
            env.log_action("e", {"camera": frame, "gear": 3}, 0)
            env.log_returns("e", 0.5)
    (path,) = tmp_path.iterdir()
    data = path.read_bytes()
    path.write_bytes(data[: data.rindex(b"\x28\xb5\x2f\xfd")])  # In the last chunk, which has the close.
    cli.main(["show", str(tmp_path)])  # What it imports is not to be counted.
    tracemalloc.start()
    try:
        cli.main(["show", str(tmp_path)])
        cli.main(["show", str(tmp_path), "--episode", "e"])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    printed = capsys.readouterr().out
    assert printed.splitlines()[1].split()[-5:] == ["never", "closed", "300", "150", "0"]
    assert "camera=<120x160x3 uint8> gear=3" in printed
    assert peak < 300 * frame.nbytes / 5
