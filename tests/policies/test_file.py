"""A policy file plays as it did when it was written, or is refused before anything moves."""

import json
import random
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces

from safe_external_env import InvalidPolicyError, InvalidStepError, load_policy, load_recording, play
from safe_external_env.core.clock import Clock
from safe_external_env.core.notices import Notices
from safe_external_env.policies import LoadedPolicy, Snapshot, file_format
from safe_external_env.values.schema import MultiAgentSchema, Schema
from safe_external_env.values.space_codec import space_from_json, space_to_json
from testkit.envs import MultiRig, Rig
from testkit.policies import COMMANDS, MIXED, SAMPLE, TORQUE, VECTOR, assert_same, needs, sample_episode

from ..conformance.linear_policy import linear_snapshot

pytestmark = needs("onnxruntime")
NOTICES = Notices(Clock())


def refusal(tmp_path, data):
    (tmp_path / "policy").write_bytes(data)
    with pytest.raises(InvalidPolicyError) as caught:
        load_policy(tmp_path / "policy")
    assert str(tmp_path / "policy") in str(caught.value)
    return str(caught.value)


def parts():
    text, model = file_format.unpack(SAMPLE.read_bytes(), "")
    return json.loads(text), model


def test_a_file_of_version_1_gives_the_actions_that_it_gave():
    policy = load_policy(SAMPLE)
    assert (policy.observation_space, policy.action_space) == (MIXED, COMMANDS)
    for _ in range(2):
        for observation, real in sample_episode():
            action = policy(observation)
            assert_same(action, real)
            assert action in COMMANDS
        first, real = sample_episode()[0]
        assert not np.allclose(policy(first)["pump"], real["pump"], atol=1e-4)  # It remembers.
        policy.reset()


def test_a_loaded_policys_snapshot_is_written_as_the_very_bytes_of_its_file():
    assert load_policy(SAMPLE).snapshot.to_bytes() == SAMPLE.read_bytes()


@pytest.mark.parametrize(
    ("draw", "scaling", "rule"),
    [
        ("squashed_gaussian", "unsquash", lambda mean: 2 * np.tanh(mean)),
        ("squashed_gaussian", "none", np.tanh),
        ("gaussian", "none", lambda mean: np.clip(mean, -2, 2)),
    ],
)
def test_a_file_of_version_1_squashes_and_stays_in_its_box_also_on_a_local_client(draw, scaling, rule, tmp_path):
    linear = linear_snapshot(VECTOR, spaces.Box(-2, 2, (1,)), scale=1)
    text, model = file_format.unpack(linear.to_bytes(), "")
    description = {**json.loads(text), "draw": [draw], "scaling": scaling}
    (tmp_path / "policy").write_bytes(file_format.pack(description, model, version=1))
    policy = load_policy(tmp_path / "policy")
    sent = policy.snapshot.to_bytes()
    on_a_client = LoadedPolicy(Snapshot.from_bytes(sent), "")
    observations = np.outer([-50, -5, 5, 50], np.float32([1, 0, 1]))
    means = linear.network([[observation] for observation in observations])[0][:, :1]
    assert np.abs(means).max() > 2
    for own in (policy, on_a_client):
        assert_same(np.array([own(observation) for observation in observations]), rule(means))
    assert b"format\x12\x012" in sent[:50]  # A client of release 0.3.0 refuses it, and asks the server instead.


def test_a_deployed_rig_records_the_version_of_its_file(tmp_path):
    pytest.importorskip("mcap")
    (tmp_path / "policy").write_bytes(linear_snapshot(VECTOR, TORQUE, version=41).to_bytes())

    def script(env):
        with env.episode() as episode:
            episode.get_action([0, 0, 0])
            episode.end([0, 0, 0])

    play(Rig(script, actions=TORQUE, observations=VECTOR), load_policy(tmp_path / "policy"), record=tmp_path / "log")
    [episode] = load_recording(tmp_path / "log")
    assert list(episode.weights_versions) == [41]


@pytest.mark.parametrize("logged", [False, True])
def test_play_forgets_the_recurrent_state_of_agents_that_have_finished(logged, monkeypatch):
    policy, [(observation, action), *_] = load_policy(SAMPLE), sample_episode()
    remembered, act = [], policy.act
    monkeypatch.setattr(policy, "act", lambda seen, memory: remembered.append(len(memory)) or act(seen, memory))

    def script(env):
        with env.episode() as episode:
            for visitor in range(20):
                seen = {"host": observation, visitor: observation}
                episode.log_action(seen, dict.fromkeys(seen, action)) if logged else episode.get_action(seen)
                episode.log_returns({}, multiagent_terminated_dict={visitor: True})
            episode.get_action({"host": observation})

    play(MultiRig(script, actions=COMMANDS, observations=MIXED), policy)
    assert remembered == [0, *[1] * 20]


def test_episodes_and_agents_each_have_their_own_memory():
    policy, schema = load_policy(SAMPLE), Schema(MIXED, COMMANDS, NOTICES)
    steps = [(*schema.observations(observation).values(), action) for observation, action in sample_episode()]
    together, alone = {}, {}
    policy.act({"early": steps[0][0]}, together)
    for (observation, action), (following, next_action) in zip(steps, steps[1:]):
        actions = policy.act({"late": observation, "early": following}, together)
        assert_same(actions, {"late": action, "early": next_action})
        assert_same(policy.act({"early": observation}, alone), {"early": action})


def test_play_starts_each_episode_afresh_and_shows_the_policy_logged_steps():
    got = []

    def script(env):
        ids = [env.start_episode(), env.start_episode()]
        for t, (observation, real) in enumerate(sample_episode()):
            got.append((env.get_action(ids[0], observation), real))
            if t % 3:
                got.append((env.get_action(ids[1], observation), real))
            else:
                env.log_action(ids[1], observation, COMMANDS.sample())

    play(Rig(script, actions=COMMANDS, observations=MIXED), load_policy(SAMPLE))
    assert len(got) == 20
    assert_same(*zip(*got))


@pytest.mark.parametrize("rig", [Rig, MultiRig])
def test_play_refuses_other_spaces_before_run_starts(rig):
    ran = []
    env = rig(ran.append, actions=TORQUE, observations=MIXED)
    pytest.raises(InvalidPolicyError, play, env, load_policy(SAMPLE)).match("action space")
    assert not ran
    assert env.closing.is_set()


def test_a_bad_observation_is_refused_and_not_remembered():
    policy, [(observation, action), *_] = load_policy(SAMPLE), sample_episode()
    pytest.raises(InvalidStepError, policy, {**observation, "speed": [0, np.nan]}).match("finite")
    pytest.raises(InvalidStepError, policy, {**observation, "gear": 3}).match("from 0 to 2")
    assert_same(policy(observation), action)


def test_a_device_needs_neither_ray_nor_pytorch_nor_onnx():
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['ray', 'torch', 'onnx', 'onnxscript', 'tree']))\n"
        "from safe_external_env import load_policy\n"
        "policy = load_policy(sys.argv[1])\n"
        "assert policy(policy.observation_space.sample()) in policy.action_space"
    )
    subprocess.run([sys.executable, "-c", script, SAMPLE], check=True, timeout=100, cwd=SAMPLE.parents[2])


def test_without_onnx_runtime_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    pytest.raises(ImportError, load_policy, SAMPLE).match("pip install onnxruntime")


def test_a_file_that_is_cut_short_is_refused_wherever_it_ends(tmp_path):
    data = SAMPLE.read_bytes()
    between_fields = np.cumsum([len(span) for _, _, span in file_format._fields(memoryview(data))])[:-1]
    for length in (*range(40), *between_fields, *range(40, len(data), 499), len(data) - 1):
        assert "cut short" in refusal(tmp_path, data[:length])


def test_no_changed_bit_goes_unnoticed(tmp_path):
    chance = random.Random(0)
    for _ in range(150):
        data = bytearray(SAMPLE.read_bytes())
        data[chance.randrange(chance.choice([150, len(data)]))] ^= 1 << chance.randrange(8)
        refusal(tmp_path, data)


def test_someone_elses_file_is_refused(tmp_path):
    assert "was not written by export_policy" in refusal(tmp_path, parts()[1])
    for data in (b"\x80\x04\x95 a pickle", b"PK\x03\x04 a zip", b'{"some": "JSON"}'):
        assert "is not a policy file" in refusal(tmp_path, data)
    pytest.raises(InvalidPolicyError, load_policy, tmp_path).match("If it is a checkpoint")


def test_a_newer_format_is_refused(tmp_path):
    data = file_format.pack(*parts(), version=3)
    assert "format version 3, and this release reads up to 2. Upgrade" in refusal(tmp_path, data)


@needs("onnx")
@pytest.mark.parametrize("place", ["weights", "constant", "branch", "function", "operator"])
def test_a_file_that_refers_to_others_is_refused_even_with_a_right_checksum(place, tmp_path):
    import onnx

    described, data = parts()
    model = onnx.load_from_string(data)
    tensor = onnx.numpy_helper.from_array(np.zeros(4, np.float32), "outside")
    onnx.external_data_helper.set_external_data(tensor, "weights.bin")
    constant = onnx.helper.make_node("Constant", [], ["outside"], value=tensor)
    if place == "weights":
        model.graph.initializer.append(tensor)
    elif place == "function":
        model.functions.append(onnx.helper.make_function("", "f", [], ["outside"], [constant], []))
    else:
        branch = onnx.helper.make_graph([constant], "branch", [], [])
        nodes = {
            "constant": constant,
            "branch": onnx.helper.make_node("If", [], [], then_branch=branch),
            "operator": onnx.helper.make_node("EPContext", [], [], domain="com.microsoft"),
        }
        model.graph.node.append(nodes[place])
    assert "refers to other files" in refusal(tmp_path, file_format.pack(described, model.SerializeToString()))


@needs("onnx")
def test_the_file_is_valid_onnx_for_other_tools():
    import onnx

    onnx.checker.check_model(SAMPLE, full_check=True)
    metadata = {entry.key: entry.value for entry in onnx.load(SAMPLE).metadata_props}
    assert metadata["safe_external_env.format"] == "1"
    assert json.loads(metadata["safe_external_env.policy"]) == parts()[0]


@pytest.mark.parametrize("change", [{"state": []}, {"agents": []}, {"draw": ["gaussian"]}, {"scaling": "eval"}])
def test_a_description_that_does_not_fit_its_network_is_refused(change, tmp_path):
    described, model = parts()
    assert "cannot be run" in refusal(tmp_path, file_format.pack({**described, **change}, model))


def test_an_env_must_have_the_spaces_of_the_file():
    policy = load_policy(SAMPLE)
    reordered = spaces.Dict(list(MIXED.items())[::-1])
    policy.check(Schema(reordered, COMMANDS, NOTICES))
    policy.check(Schema(None, None, NOTICES))
    policy.check(MultiAgentSchema({"a": MIXED, "b": MIXED}, COMMANDS, NOTICES))
    stronger = spaces.Dict({**COMMANDS, "pump": spaces.Box(TORQUE.low, 2 * TORQUE.high)})
    shifted = spaces.Dict({**MIXED, "gear": spaces.Discrete(3, start=1)})
    for schema, words in [
        (Schema(MIXED, stronger, NOTICES), "action space .* but the env's is"),
        (Schema(shifted, COMMANDS, NOTICES), "observation space .* but the env's is"),
        (Schema(spaces.Text(3), COMMANDS, NOTICES), "but the env's is Text"),
        (MultiAgentSchema({"a": MIXED, "b": TORQUE}, COMMANDS, NOTICES), "but agent 'b'"),
    ]:
        pytest.raises(InvalidPolicyError, policy.check, schema).match(words)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(np.float32([-np.inf, 0.1]), np.float32([3.4e38, np.inf])),
        spaces.Box(0, 255, (1080, 1920, 3), np.uint8),
        spaces.Box(-1, 1, ()),
        spaces.MultiBinary([2, 3]),
        spaces.Dict({1: spaces.Discrete(2, start=-4), 0: spaces.Tuple([spaces.MultiBinary(2)])}),
    ],
)
def test_spaces_survive_in_a_few_bytes_of_strict_json(space):
    text = json.dumps(space_to_json(space), allow_nan=False)
    assert space_from_json(json.loads(text)) == space
    assert len(text) < 300
