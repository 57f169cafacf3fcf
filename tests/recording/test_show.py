"""The command show."""

import contextlib
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
from gymnasium import spaces

from safe_external_env import cli, load_recording
from safe_external_env.core.turns import SOLO
from safe_external_env.recording import blocks, events
from testkit.envs import MultiRig, Rig, eventually, handle, obs

from .support import SetClock, drive

BERLIN = "CET-1CEST,M3.5.0,M10.5.0/3"  # In 2026, the clocks change on March 29 and October 25.


@pytest.fixture
def berlin(monkeypatch):
    if not hasattr(time, "tzset"):
        pytest.skip("the time zone cannot be set")
    with monkeypatch.context() as patch:
        patch.setenv("TZ", BERLIN)
        time.tzset()
        yield
    time.tzset()


@pytest.fixture
def add(tmp_path, monkeypatch):
    """Records an episode that began at a given time, and took a step a second."""

    def add(episode_id, began, steps=10, error=None, rig=None):
        wall, clock = int(datetime.fromisoformat(began).timestamp()) * 10**9, SetClock()
        monkeypatch.setattr(events, "time", SimpleNamespace(time_ns=lambda: wall))
        env = Rig(clock=clock, record=tmp_path)
        if rig:
            handle(env).rig = rig
        with contextlib.suppress(OSError), env.episode(episode_id) as episode:
            for step in range(steps):
                drive(env, episode_id, 1, step)
                clock.seconds += 1
            if error:
                episode.get_action(obs(steps), timeout=0, fallback=7)
                raise OSError(error)
            episode.end(obs(steps))
        env.close()

    return add


@pytest.fixture
def show(tmp_path, capsys):
    """Returns what the command printed. With ``fails``, that must be one line, and the status 2."""

    def show(*arguments, fails=False):
        status = cli.main(["show", str(tmp_path), *map(str, arguments)])
        out, error = capsys.readouterr()
        assert status == (2 if fails else 0), error
        assert not fails or (error.count("\n") == 1 and not out)
        return error if fails else out

    return show


def chosen(text):
    return text.split()[1]


def test_it_lists_the_episodes(add, show):
    add("late", "2026-03-01T03:12:20", 3, "jammed", rig="left")
    add("early", "2026-03-01T03:11:00", 4)
    assert [line.split() for line in show().splitlines()] == [
        ["began", "episode", "rig", "outcome", "steps", "return", "late", "reason"],
        ["2026-03-01", "03:11:00", "early", "-", "ended", "4", "6", "0"],
        ["2026-03-01", "03:12:20", "late", "left", "aborted", "4", "3", "1", "by", "OSError:", "jammed"],
    ]
    assert "early" not in show("--rig", "left")
    assert [line.split()[2] for line in show("--failed").splitlines()[1:]] == ["late"]


def test_it_prints_an_episode_s_last_steps(add, show):
    add("e", "2026-03-01T03:12:20", 30)
    rows = [line.split() for line in show("--episode", "e", "--steps", 2).splitlines()[-4:]]
    assert rows[0][:4] == ["step", "time", "observation", "action"]
    assert rows[1:] == [
        ["28", "03:12:48.000", "[28", "0", "0]", "8", "28", "driver", "0.00", "ms"],
        ["29", "03:12:49.000", "[29", "0", "0]", "9", "29", "driver", "0.00", "ms"],
        ["30", "[30", "0", "0]"],
    ]


def test_an_episode_that_never_closed_is_listed_and_found(add, show, tmp_path):
    add("e", "2026-03-01T03:12:20", 5)
    (path,) = tmp_path.iterdir()
    data = path.read_bytes()
    path.write_bytes(data[: data.rindex(b"\x28\xb5\x2f\xfd")])  # In the last chunk, which has the close.
    assert show().splitlines()[1].split()[2:] == ["e", "-", "never", "closed", "5", "10", "0"]
    assert "never closed; last heard of 2026-03-01 03:12:25" in show("--at", "3:12")


def test_many_open_episodes_are_listed_in_one_pass(show, tmp_path, monkeypatch):
    with Rig(record=tmp_path) as env:
        for number in range(60):
            drive(env, env.start_episode(f"e{number}"), 1, number)
            if number % 2:
                env.end_episode(f"e{number}", None)
        eventually(lambda: sum(episode.outcome == "ended" for episode in load_recording(tmp_path)) == 30)
        unpacked, breakup = [], blocks.breakup_chunk
        monkeypatch.setattr(blocks, "breakup_chunk", lambda chunk, **k: unpacked.append(chunk) or breakup(chunk, **k))
        rows = [line.split() for line in show().splitlines()[1:]]
    assert [row[-3:] for row in rows] == [["1", str(number), "0"] for number in range(60)]
    assert len(unpacked) <= 2 * len({chunk.data for chunk in unpacked})


def test_times_as_people_type_them(berlin, add, show):
    add("before", "2026-03-01T03:11:45")
    add("wanted", "2026-03-01T03:12:25")
    add("afternoon", "2026-03-01T15:12:25")
    local = ["3:12", "03:12", " 03:12:30 ", "3:12 am", "03:12:30.5", "2026-03-01T03:12", "2026-3-1 3:12:30,123"]
    zoned = ["02:12Z", "2026-03-01T02:12:30Z", "2026-03-01t02:12z", "2026-03-01 02:12 UTC", "2026-02-28T21:12-0500"]
    for typed in [*local, *zoned, "2026-03-01T03:12:30.123456789+01:00", "2026-03-01 07:42:30+05:30"]:
        assert chosen(show("--at", typed)) == "wanted", typed
    assert chosen(show("--at", "3:12PM")) == "afternoon"


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("03/01/2026 03:12", "year first"),
        ("2026-03-01", "is not a time"),
        ("25:00", "hour must be"),
        ("13:00 pm", "hour must be"),
        ("2026-02-30T03:12", "day"),
        ("03:12+99:00", "is not a time"),
        ("2026-04-01T03:12", "No episode was open at 2026-04-01T03:12. The recording goes from 2026-03-01 03:12:25"),
        ("0001-01-01T03:12", "No episode was open"),
    ],
)
def test_a_time_that_is_wrong_gets_its_cause(add, show, typed, words):
    add("e", "2026-03-01T03:12:25")
    assert words in show("--at", typed, fails=True)


def test_within_the_minute_the_episode_that_went_wrong_comes_first(add, show):
    add("fine", "2026-03-01T03:11:55")
    add("crash", "2026-03-01T03:12:20", error="jammed", rig="left")
    add("other", "2026-03-01T03:12:20", rig="right")
    text = show("--at", "03:12")
    assert chosen(text) == "crash" and "2 more at 03:12" in text and "other" in text
    assert chosen(show("--at", "03:12:01")) == "fine"
    assert chosen(show("--at", "03:12", "--rig", "right")) == "other"


def test_a_time_at_which_none_was_open_gives_the_nearest_and_how_far_off_it_is(add, show):
    add("first", "2026-03-01T03:12:20", rig="left")
    add("second", "2026-03-01T23:59:49", rig="right")
    for arguments, episode_id, note in [
        (["2026-03-01 03:12:30,001"], "first", "was over 1 ms earlier"),
        (["03:12:15"], "first", "began 5 s later"),
        (["2026-03-01 20:00"], "second", "began 3:59:49 later"),
        (["20:00", "--rig", "left"], "first", "began 7:12:20 later"),
        (["00:00:01"], "second", "was over 2 s earlier"),
        (["2026-03-02 00:00:01", "--episode", "first"], "first", "was over 20:47:31 earlier"),
    ]:
        text = show("--at", *arguments)
        assert chosen(text) == episode_id and f"It was not open at {arguments[0]}, but {note}." in text, text
    assert "not open" not in show("--at", "03:12:25")
    assert "No episode of the rig 'none'" in show("--at", "3:12", "--rig", "none", fails=True)


def test_the_time_at_which_an_abort_was_logged_gives_that_episode_though_the_next_had_begun(add, show):
    add("crash", "2026-03-01T03:12:20", error="jammed")
    add("next", "2026-03-01T03:12:30")
    text = show("--at", "2026-03-01 03:12:30,004")
    assert chosen(text) == "crash" and "was over 4 ms earlier" in text and "1 more" in text
    assert chosen(show("--at", "03:12:32")) == "next"


def test_each_step_has_the_version_of_the_weights_that_chose_its_action(show, tmp_path):
    with Rig(record=tmp_path) as env, ThreadPoolExecutor(1) as driver:
        env.start_episode("e")
        for version in (0, 41):
            call = driver.submit(env.get_action, "e", obs(0))
            handle(env).answer(handle(env).take(), [{SOLO: 1}], version)
            call.result()
    header, *rows = show("--episode", "e").splitlines()[-3:]
    assert [row[header.index("weights") :] for row in rows] == ["0", "41"]


def test_a_time_that_several_nights_share_names_them(berlin, add, show):
    for day in (1, 3):
        add(f"night{day}", f"2026-03-0{day}T03:12:25")
    add("once", "2026-03-02T04:00:00")
    error = show("--at", "3:12", fails=True)
    assert "several days" in error and "2026-03-01T03:12+01:00, 2026-03-03T03:12+01:00" in error
    assert chosen(show("--at", "2026-03-03T03:12+01:00")) == "night3"
    assert chosen(show("--at", "4:00")) == "once"


def test_the_hour_that_came_twice(berlin, add, show):
    add("summer", "2026-10-25T02:30:05+02:00")
    add("winter", "2026-10-25T02:30:05+01:00")
    add("only in winter", "2026-10-25T02:40:05+01:00")
    error = show("--at", "2026-10-25 02:30", fails=True)
    assert "clocks went back" in error and "2026-10-25T02:30+02:00, 2026-10-25T02:30+01:00" in error
    assert [chosen(show("--at", typed)) for typed in ("02:30+02:00", "02:30+01:00", "2:40")] == [
        "summer",
        "winter",
        "only",
    ]


def test_the_hour_that_never_was(berlin, add, show):
    add("e", "2026-03-29T01:59:58+01:00")
    assert "clocks went forward" in show("--at", "02:00", fails=True)
    assert "03:00:07.000" in show("--at", "03:00")


def test_an_id_that_two_episodes_share_needs_a_time_or_a_rig(add, show):
    add("e1", "2026-03-01T03:00:00", 2, rig="left")
    add("e1", "2026-03-01T04:00:00", 3, rig="right")
    add("e17", "2026-03-01T05:00:00", 4)
    assert "2 episodes match 'e1'" in show("--episode", "e1", fails=True)
    assert "3 steps" in show("--episode", "e1", "--at", "4:00")
    assert "2 steps" in show("--episode", "e", "--rig", "left")
    assert "more of the id" in show("--episode", "e", fails=True)
    assert "no episode 'x'" in show("--episode", "x", fails=True)


def texts_in(path):
    return [element.text for element in ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")]


def test_ids_and_reasons_stay_text_in_the_terminal_and_the_plot(add, show, tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    add("$\\frac$\x1b[2J", "2026-03-01T03:12:20", error="cost $5\nor $6^\x07", rig="$x_$")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        printed = show() + show("--at", "3:12", "--plot", tmp_path / "e.svg")
    assert printed.replace("\n", "").isprintable() and printed.count(r"cost $5\nor $6^\x07") == 2
    texts = texts_in(tmp_path / "e.svg")
    assert r"Episode $\frac$\x1b[2J of the rig $x_$" in texts
    assert {"observation", "action", "reward", "latency (ms)", "fallback"} <= set(texts)


def test_several_agents_images_and_an_episode_with_no_step(show, tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    seen = spaces.Dict(camera=spaces.Box(0, 255, (8, 8, 3), np.uint8), gear=spaces.Discrete(4))
    env = MultiRig(observations=seen, record=tmp_path)
    env.start_episode("game"), env.start_episode("empty")
    for agent in ("_a", "b", "_a"):
        env.log_action("game", {agent: {"camera": np.zeros((8, 8, 3)), "gear": 2}}, {agent: 1})
    env.close()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        rows = show("--episode", "game", "--plot", tmp_path / "game.svg").splitlines()[-3:]
    assert [row.split()[:2] for row in rows] == [["0", "_a"], ["1", "b"], ["2", "_a"]]
    assert "camera=<8x8x3 uint8> gear=2" in rows[0]
    assert {"observation.camera (mean)", "agent _a", "agent b"} <= set(texts_in(tmp_path / "game.svg"))
    assert "0 steps" in show("--episode", "empty", "--plot", tmp_path / "empty.png")
    assert (tmp_path / "empty.png").read_bytes().startswith(b"\x89PNG")


def test_bad_input_gets_one_line(add, show, tmp_path, monkeypatch):
    assert "no episodes" in show()
    assert "is empty" in show("--at", "3:12", fails=True)
    add("e", "2026-03-01T03:12:20", 1)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "--at or --episode" in show("--plot", "e.png", fails=True)
    for name in ("e", "e.pgf"):
        assert "ends in one of .png" in show("--episode", "e", "--plot", name, fails=True)
    assert "[record]" in show("--episode", "e", "--plot", "e.png", fails=True)
    (tmp_path / "other.mcap").write_text("hello")
    assert "other.mcap" in show(fails=True)


def test_a_name_that_begins_with_a_tilde_need_not_be_a_home_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    env = Rig(record="~no such user")
    env.log_action(env.start_episode("e"), obs(0), 0)
    env.close()
    assert cli.main(["show", "~no such user"]) == 0
    assert "aborted" in capsys.readouterr().out


def test_an_episode_has_one_return_though_a_reward_came_before_its_first_action(show, tmp_path):
    env = Rig(record=tmp_path)
    env.log_returns(env.start_episode("e"), 5)
    env.log_action("e", obs(0), 0)
    env.log_returns("e", 1)
    env.end_episode("e", None)
    env.close()
    assert show().split()[-2] == "6"
    assert "return 6," in show("--episode", "e")
