import pickle
import re
import threading
import tracemalloc
import weakref
from collections import OrderedDict, deque
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from gymnasium import spaces

from safe_external_env import InvalidStepError, SafeExternalEnv
from safe_external_env.rllib.versions import SPACES
from safe_external_env.values.converters import converter
from safe_external_env.values.spaces import translate
from testkit.envs import ACTIONS, OBSERVATIONS, MultiRig, Rig, obs, waiting_steps

BOX = spaces.Box(-1, 1, (2,), np.float32)
ONE = spaces.Box(-1, 1, (1,), np.float32)
WIDE = spaces.Box(-np.inf, np.inf, (40,), np.float32)
PIXELS = spaces.Box(0, 255, (2,), np.uint8)
NESTED = spaces.Dict({"arm": spaces.Tuple([BOX, spaces.Discrete(3)]), "grip": spaces.Dict({"force": ONE})})
F32 = lambda *numbers: np.array(numbers, np.float32)  # noqa: E731
HIDDEN = np.ma.masked_equal(F32(0.5, -1), -1)
GRID = spaces.Box(-1, 1, (1, 2), np.float32)


def rig_for(space):
    if SPACES is not spaces and re.search("Text|Sequence|Graph", repr(space)):
        pytest.skip("this Ray's gym has no such space")
    return Rig(observations=space)


def recorded(space, value):
    with rig_for(space) as env:
        env.log_action(env.start_episode(), value, 0)
        return waiting_steps(env)[0].turns["agent0"].observation


@pytest.mark.parametrize(
    ("space", "given", "expected"),
    [
        (BOX, [0, 1], F32(0, 1)),
        (BOX, (0.5, np.float64(1)), F32(0.5, 1)),
        (BOX, [True, False], F32(1, 0)),
        (BOX, np.arange(4.0)[::2] / 2, F32(0, 1)),
        (ONE, np.array([0.1]), F32(0.1)),
        (ONE, 0.25, F32(0.25)),
        (BOX, np.ma.masked_equal(F32(0, 1), -1), F32(0, 1)),
        (BOX, [Decimal("0.5"), Fraction(1, 4)], F32(0.5, 0.25)),
        (ONE, Decimal("0.5"), F32(0.5)),
        (GRID, np.array([[Decimal("0.5"), 1]], object), F32([0.5, 1])),
        (spaces.Box(0, 1e30, (1,), np.float32), [2**70], F32(2.0**70)),
        (spaces.Box(0, 2**62, (1,), np.int64), [Decimal(2**53 + 1)], np.array([2**53 + 1])),
        (spaces.Discrete(3), Decimal(2), np.int64(2)),
        (spaces.Sequence(ONE), [[0.5], 1], (F32(0.5), F32(1))),
        (PIXELS, [0.0, 255.0], np.array([0, 255], np.uint8)),
        (spaces.Discrete(3), 2, np.int64(2)),
        (spaces.Discrete(3), 2.0, np.int64(2)),
        (spaces.Discrete(3), np.array([1], np.int8), np.int64(1)),
        (spaces.Discrete(3, start=-1), -1, np.int64(-1)),
        (spaces.MultiDiscrete([2, 5]), (1, 4), np.array([1, 4])),
        (spaces.MultiBinary(2), [True, 0], np.array([1, 0], np.int8)),
        (spaces.Tuple([BOX, ONE]), [np.zeros(2), np.ones(1)], (F32(0, 0), F32(1))),
        (
            NESTED,
            {"grip": {"force": [1]}, "arm": [[0, 1], 2]},
            {"arm": (F32(0, 1), np.int64(2)), "grip": {"force": F32(1)}},
        ),
    ],
)
def test_values_get_the_spaces_own_types(space, given, expected):
    assert typed(recorded(space, given)) == typed(expected)


def typed(value):
    if isinstance(value, (dict, tuple)):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return type(value), {key: typed(part) for key, part in parts}
    return type(value), value.dtype, value.tolist()


@pytest.mark.parametrize(
    ("space", "bad", "says"),
    [
        (BOX, [1, 2, 3], r"Bad observation: expected shape \(2,\) for Box.*got list \[1, 2, 3\]"),
        (BOX, np.zeros((1, 2), np.float32), r"shape \(2,\).*shape \(1, 2\)"),
        (BOX, 0.0, r"shape \(2,\)"),
        (BOX, [0, float("nan")], "finite numbers.*nan"),
        (BOX, F32(0, np.nan), "finite numbers.*nan"),
        (WIDE, np.full(40, np.nan, np.float32), "finite numbers"),
        (WIDE, np.full(40, np.inf, np.float32), "finite numbers"),
        (BOX, [1e300, 0], "float32 can hold"),
        (BOX, None, "expected numbers.*None"),
        (BOX, ["0", "1"], "expected numbers"),
        (BOX, [[0], [0, 1]], "expected numbers"),
        (BOX, [1j, 0], "expected numbers"),
        (BOX, HIDDEN, r"no masked value.*\[0.5 --\].*filled"),
        (BOX, [0.5, np.ma.masked], "no masked value"),
        (BOX, np.array([0.5, np.ma.masked], object), "no masked value"),
        (GRID, [HIDDEN], "no masked value"),
        (GRID, deque([HIDDEN]), "no masked value"),
        (spaces.Discrete(3), np.ma.array(1, mask=True), "no masked value"),
        (spaces.MultiBinary(2), np.ma.masked_equal([0, 1], 1), "no masked value"),
        (NESTED, {"arm": [HIDDEN, 0], "grip": {"force": 0}}, r"observation\['arm'\]\[0\]: expected no masked"),
        (BOX, [Decimal("NaN"), 0], "finite numbers"),
        (BOX, np.array(["0", 1], object), "expected numbers"),
        (spaces.Discrete(3), Decimal("1.5"), "int64 can hold"),
        (spaces.Text(5), np.nan, "expected a string"),
        (spaces.Text(5), None, "expected a string"),
        (spaces.Dict(name=spaces.Text(5)), {"name": None}, r"observation\['name'\]: expected a string"),
        (spaces.Sequence(ONE), [[0], [np.nan]], "item of the observation: expected finite"),
        (spaces.Tuple([spaces.Sequence(ONE)]), [None], "a tuple or list for Sequence"),
        (spaces.Tuple([spaces.Graph(ONE, None)]), [None], "a member of Graph"),
        (spaces.Graph(ONE, None), spaces.GraphInstance(F32([np.nan]), None, None), "finite numbers"),
        (PIXELS, [0.5, 1], "uint8 can hold"),
        (PIXELS, np.array([256, 0]), "uint8 can hold.*int64 array"),
        (PIXELS, [-1, 0], "uint8 can hold"),
        (spaces.Discrete(3), 3, "integer from 0 to 2"),
        (spaces.Discrete(3), 1.5, "int64 can hold"),
        (spaces.MultiDiscrete([2, 5]), [2, 0], "a member of"),
        (spaces.MultiBinary(2), [2, 0], "a member of"),
        (NESTED, {"arm": [[0, 0], 0]}, r"Add the missing \['grip'\]"),
        (NESTED, {"arm": [[0, 0], 0], "grip": {"force": 0, "x": 1}}, r"observation\['grip'\].*Remove \['x'\]"),
        (NESTED, {"arm": [[0], 0], "grip": {"force": 0}}, r"Bad observation\['arm'\]\[0\]: expected shape"),
        (NESTED, {"arm": [[0, 0]], "grip": {"force": 0}}, "list of 2 items"),
        (NESTED, [1, 2], "a dict with the keys"),
    ],
)
@pytest.mark.parametrize("method", ["get_action", "get_actions", "log_action", "end_episode"])
def test_a_bad_observation_is_named_and_loses_nothing(space, bad, says, method):
    if bad is None and method == "end_episode":
        bad = [None, None]
    with rig_for(space) as env:
        env.log_action(env.start_episode("a"), space.sample(), 0)
        env.log_returns("a", 3, {"k": 1})
        arguments = {"get_actions": ({"a": bad},), "log_action": ("a", bad, 0)}.get(method, ("a", bad))
        with pytest.raises(InvalidStepError, match=f"(?s){says}"):
            getattr(env, method)(*arguments)
        env.end_episode("a", space.sample())
        _, last = (step.turns["agent0"] for step in waiting_steps(env))
        assert (last.reward, last.info, last.terminated) == (3, {"k": 1}, True)


@pytest.mark.parametrize("reward", [2, 2.0, np.float16(2), np.int8(2), np.array(2.0), [2], Fraction(2), [Decimal(2)]])
def test_rewards_become_floats(reward):
    with Rig() as env:
        env.log_returns(env.start_episode(), reward)
    assert (type(env.reports[0].total_reward), env.reports[0].total_reward) == (float, 2)


@pytest.mark.parametrize("reward", [None, "1", np.nan, -np.inf, 1e39, 10**400, 1j, [1, 2], {"a": 1}], ids=type)
def test_a_bad_reward_is_refused_together_with_its_info(reward):
    with Rig() as env:
        env.log_action(env.start_episode("a"), obs(0), 0)
        with pytest.raises(InvalidStepError, match="Bad reward: expected one finite number"):
            env.log_returns("a", reward, {"k": 1})
        env.end_episode("a", obs(1))
        last = waiting_steps(env)[-1].turns["agent0"]
        assert (last.reward, last.info) == (0, {})


@pytest.mark.parametrize(
    ("infos", "expected"),
    [([""], {}), ([[]], {}), ([[1, 2]], {"info": [1, 2]}), ([{"a": 1, "b": 1}, None, {"b": 2}], {"a": 1, "b": 2})],
)
def test_infos_of_any_kind_become_one_dict(infos, expected):
    with Rig() as env:
        env.log_action(env.start_episode("a"), obs(0), 0)
        for info in infos:
            env.log_returns("a", 1, info)
        env.end_episode("a", obs(1))
        assert waiting_steps(env)[-1].turns["agent0"].info == expected


def test_a_masked_reward_action_or_flag_is_refused():
    hidden = np.ma.array([1], mask=True)
    with MultiRig(actions=BOX) as env:
        env.start_episode("a")
        for call in (
            lambda: env.log_returns("a", {0: hidden}),
            lambda: env.log_returns("a", {0: np.ma.masked}),
            lambda: env.log_returns("a", {0: 1}, None, {0: hidden}),
            lambda: env.log_action("a", {0: obs(0)}, {0: HIDDEN}),
        ):
            with pytest.raises(InvalidStepError, match="no masked value"):
                call()


@pytest.mark.parametrize("bad", [np.nan, {"arm": [HIDDEN]}, (1, F32(np.inf))])
def test_with_no_space_a_gap_in_the_reading_is_still_refused(bad):
    assert recorded(None, {"arm": [1.0, None]}) == {"arm": [1.0, None]}
    with pytest.raises(InvalidStepError, match="finite numbers and no masked value"):
        recorded(None, bad)


def test_a_pandas_row_of_mixed_types_is_converted():
    pandas = pytest.importorskip("pandas")
    row = pandas.DataFrame({"name": ["arm"], "angle": [0.5], "closed": [True]}).iloc[0][["angle", "closed"]]
    assert recorded(BOX, row).tolist() == [0.5, 1]
    with pytest.raises(InvalidStepError, match="Bad observation"):
        recorded(BOX, pandas.Series([0.5, None], dtype="Float64"))


def test_tensors_that_need_a_gradient_are_converted():
    torch = pytest.importorskip("torch")
    tensor = torch.ones(2, requires_grad=True) / 2
    for value in (tensor, list(tensor), tensor.bfloat16()):
        assert recorded(BOX, value).tolist() == [0.5, 0.5]
    with Rig() as env:
        env.log_returns(env.start_episode(), tensor.sum(), {"value": tensor})
    assert env.reports[0].total_reward == 1


def test_an_info_that_cannot_be_copied_is_named():
    with Rig() as env, pytest.raises(InvalidStepError, match=r"info\['lock'\]"):
        env.log_returns(env.start_episode(), 1, {"lock": threading.Lock()})


def stored(info):
    with MultiRig() as env:
        env.log_action(env.start_episode("a"), {0: obs(0)}, {0: 0})
        for _ in range(2):
            env.log_returns("a", {0: 1}, {0: info(env)})
        env.end_episode("a", {0: obs(1)})
        return waiting_steps(env)[-1].turns[0].info


@pytest.mark.parametrize("part", [lambda env: lambda: env, weakref.ref], ids=["closure", "weak reference"])
def test_the_part_of_an_info_that_does_not_pickle_becomes_text_and_is_named_once(part, caplog, monkeypatch):
    assert callable(stored(lambda env: {"read": part(env)})["read"])  # It is kept where it need not travel.
    monkeypatch.setattr("safe_external_env.values.infos.InfoCopier.in_worker", True)
    info = pickle.loads(pickle.dumps(stored(lambda env: {"arm": {"read": [part(env), 1], "angle": 0.5}})))
    assert (type(info["arm"]["read"][0]), info["arm"]["read"][1], info["arm"]["angle"]) == (str, 1, 0.5)
    [record] = caplog.records
    assert record.message.startswith("The info['arm']['read'] holds a")


def test_an_info_that_refers_to_itself_is_cut_there(caplog):
    shared = [1]
    info = {"a": shared, "b": shared, "more": []}
    info["more"].append(info)
    assert stored(lambda env: info) == {"a": [1], "b": [1], "more": ["..."]}
    assert "info['more'] refers to itself" in caplog.text


def test_all_else_in_an_info_is_an_exact_copy(caplog):
    info = {"id": 2**100, "joints": {0: [1.5], (1, 2): OrderedDict(a=[1])}, "double": lambda x: 2 * x}
    copied = stored(lambda env: info)
    assert (copied, caplog.text) == (info, "")
    assert copied["joints"][0] is not info["joints"][0]
    assert copied["joints"][1, 2]["a"] is not info["joints"][1, 2]["a"]


def test_an_overshoot_passes_unchanged_and_warns_once(caplog):
    with Rig(observations=BOX, actions=ONE) as env:
        env.start_episode("a")
        for _ in range(3):
            env.log_action("a", [1.5, 0], [-2])
        step = waiting_steps(env)[-1]
    assert (step.turns["agent0"].observation[0], step.actions["agent0"][0]) == (1.5, -2)
    assert [record.message.split(" [")[0] for record in caplog.records] == ["The observation", "The action"]


def test_a_logged_action_that_rllib_could_not_store_is_refused():
    with Rig() as env, pytest.raises(InvalidStepError, match="Bad action: expected an integer from 0 to 9"):
        env.log_action(env.start_episode(), obs(0), 10)


def test_spaces_that_are_set_after_init_are_used():
    with Rig(observations=None) as env:
        env.observation_space = BOX
        with pytest.raises(InvalidStepError, match="shape"):
            env.get_action(env.start_episode(), obs(0))


def test_spaces_of_old_gym_and_of_gymnasium_are_interchangeable():
    old = pytest.importorskip("gym.spaces", reason="old gym is installed beside Ray 2.2 only")
    space = spaces.Dict(OrderedDict(z=NESTED, m=spaces.MultiDiscrete([2, 3]), b=spaces.MultiBinary(2)))
    there = translate(space, old)
    assert isinstance(there, old.Dict)
    assert translate(there, spaces) == space
    for given in (space, there):
        with Rig(observations=given) as env:
            assert isinstance(env.observation_space, SPACES.Dict)
        assert there.contains(recorded(given, space.sample()))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("max_concurrent", value) for value in (0, -1, 1.5, "2", True, float("nan"))),
        *((name, value) for name in ("idle_timeout", "action_timeout") for value in (0, -1, "5", float("nan"))),
        ("on_limit", "block"),
        ("realtime", "yes"),
        ("exclusive", ""),
        ("exclusive", True),
        ("action_space", 2),
        ("observation_space", {"a": BOX}),
    ],
)
def test_a_bad_constructor_argument_fails_there(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must be .*but it is"):
        SafeExternalEnv(**{"action_space": ACTIONS, "observation_space": OBSERVATIONS, name: value})


@pytest.mark.parametrize("episode_id", ["never started", None, ["a"]])
def test_an_unknown_id_is_a_value_error_as_upstream(episode_id):
    with Rig() as env:
        for method in (env.get_action, env.end_episode):
            with pytest.raises(ValueError, match="not found"):
                method(episode_id, obs(0))


@pytest.mark.parametrize(
    ("method", "arguments", "says"),
    [
        ("log_returns", (1.0,), "Bad reward: expected a dict by agent id"),
        ("log_returns", ({0: 1, 1: np.nan},), "Bad reward of agent 1"),
        ("log_returns", ({0: 1}, None, True), "Bad done flags: expected a dict"),
        ("log_returns", ({0: 1}, None, {0: "yes"}), "done flag of agent 0"),
        ("log_returns", ({"__all__": 1},), "not an agent"),
        ("get_action", (obs(0),), "Bad observation: expected a dict by agent id"),
        ("get_action", ({0: obs(0), 1: [1]},), r"Agent 1: Bad observation: expected shape \(3,\)"),
        ("log_action", ({0: obs(0), 1: obs(0)}, {0: 1}), "Pass one action for each"),
    ],
)
def test_bad_multi_agent_input_has_no_effect(method, arguments, says):
    with MultiRig() as env:
        env.log_action(env.start_episode("a"), {0: obs(0)}, {0: 1})
        with pytest.raises(InvalidStepError, match=says):
            getattr(env, method)("a", *arguments)
        env.end_episode("a", {})
        assert {agent: turn.reward for agent, turn in waiting_steps(env)[-1].turns.items()} == {0: 0}


def test_each_agent_is_checked_against_its_own_space():
    with MultiRig(observations={"a": BOX, "b": ONE}, actions={"a": ACTIONS, "b": ONE}) as env:
        env.log_action(env.start_episode("e"), {"a": [0, 0], "b": 0}, {"a": 3, "b": 0.5})
        with pytest.raises(InvalidStepError, match="Bad observation of agent 'b'"):
            env.get_action("e", {"b": [0, 0]})
        with pytest.raises(InvalidStepError, match="agent 'c' has no space"):
            env.get_action("e", {"c": [0, 0]})
    with pytest.raises(ValueError, match="Give each agent both spaces"):
        MultiRig(observations={"a": BOX}, actions={"b": ACTIONS})


def test_two_dict_spaces_with_the_same_keys_are_by_agent_and_one_alone_is_shared():
    with MultiRig(observations=spaces.Dict(a=BOX, b=ONE), actions=spaces.Dict(a=ACTIONS, b=ACTIONS)) as env:
        env.log_action(env.start_episode(), {"b": 0.5}, {"b": 1})
        assert waiting_steps(env)[0].turns["b"].observation.tolist() == [0.5]
    with MultiRig(observations=spaces.Dict(b=ONE)) as env:
        env.log_action(env.start_episode(), {"b": {"b": 0.5}}, {"b": 1})
        assert waiting_steps(env)[0].turns["b"].observation["b"].tolist() == [0.5]


def test_a_finished_agent_takes_no_more_turns_or_rewards(caplog):
    with MultiRig() as env:
        env.log_action(env.start_episode("e"), {0: obs(0), 1: obs(0)}, {0: 1, 1: 1})
        env.log_returns("e", {0: 5}, None, {0: True})
        assert env.get_action("e", {0: obs(1)}) == {}
        env.log_action("e", {1: obs(2)}, {1: 1})
        turn = waiting_steps(env)[-1].turns[0]
        assert (turn.observation[0], turn.reward, turn.terminated, turn.info) == (1, 5, True, {})
        with pytest.raises(InvalidStepError, match="Agent 0 finished in an earlier step"):
            env.get_action("e", {0: obs(3)})
        env.log_returns("e", {0: 0, 1: 1})
        assert caplog.text == ""
        env.log_returns("e", {0: 1})
        assert "not trained on" in caplog.text


def test_a_long_text_among_numbers_is_refused_in_little_memory():
    convert = converter(spaces.Box(0, 1, (201,)), "observation", print)
    tracemalloc.start()
    try:
        pytest.raises(InvalidStepError, convert, [0] * 200 + ["x" * 100_000]).match("expected numbers")
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
