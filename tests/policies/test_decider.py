"""Steps that are decided in the caller's thread, and their decisions as they come from the network."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest

from safe_external_env import InvalidStepError
from safe_external_env.core.turns import SOLO
from safe_external_env.policies import Snapshot, SnapshotDecider
from safe_external_env.values.converters import converter
from testkit.policies import COMMANDS, MIXED, SAMPLE, assert_same, needs, sample_episode

pytestmark = needs("onnxruntime")


@pytest.fixture
def snapshot():
    snapshot = Snapshot.from_bytes(SAMPLE.read_bytes())
    snapshot.explore, snapshot.version = True, 7
    return snapshot


@pytest.fixture
def decider(snapshot):
    decider = SnapshotDecider(np.random.default_rng(0))
    decider.swap(snapshot)
    return decider


def step(number=0, episode=None):
    observation = converter(MIXED, "", None)(sample_episode()[number][0])
    turns = {SOLO: SimpleNamespace(observation=observation)}
    return SimpleNamespace(episode=episode or SimpleNamespace(explore=True, memory=None), turns=turns, number=number)


def test_in_one_call_each_episode_explores_or_not_and_has_its_own_state(decider):
    episodes = [SimpleNamespace(explore=explore, memory=None) for explore in (True, False)]
    for number, (_, best) in enumerate(sample_episode()):
        (drawn, _), (greedy, decisions) = decider([step(number, episode) for episode in episodes], None)
        assert_same(greedy[SOLO], best)
        assert drawn[SOLO] in COMMANDS
        assert not np.array_equal(drawn[SOLO]["pump"], greedy[SOLO]["pump"])
        assert decisions[SOLO].version == 7


def test_a_call_beyond_the_budget_is_declined_whole_and_changes_nothing(decider):
    steps = [step(), step()]
    decider.allow(1)
    assert decider(steps, None) is None
    assert steps[0].episode.memory is None
    assert decider(steps[:1], None)
    assert decider(steps[1:], None) is None
    assert decider.decide(steps[1:])
    decider.allow(None, starts=False)
    assert decider([step(0)], None) is None
    assert decider([step(1)], None)
    decider.swap(None)
    assert decider([step(1)], None) is None


def test_a_timeout_that_the_network_might_overrun_is_left_to_the_sampler(decider):
    assert decider([step()], 1000.0)
    assert decider([step()], 1e-6) is None
    assert decider([step()], 1000.0)


def test_a_running_filter_learns_in_the_decider_and_not_in_the_snapshot(snapshot):
    snapshot.preprocessors[None].stages[1].running = snapshot.preprocessors[None].learns = True
    decider, before = SnapshotDecider(), snapshot.to_bytes()
    decider.swap(snapshot)
    first, second = (decider([step()], None)[0][1][SOLO].seen[0] for _ in range(2))
    assert np.abs(second).sum() < np.abs(first).sum()
    assert snapshot.to_bytes() == before


def test_a_decision_survives_the_wire(snapshot, decider):
    for _, decisions in [*decider([step()], None), *decider([step(), step()], None)]:
        assert_same(snapshot.unpack(snapshot.pack(decisions[SOLO])), decisions[SOLO], 0)


@pytest.mark.parametrize(
    ("field", "index", "spoil"),
    [
        ("version", None, lambda _: True),
        ("version", None, lambda _: 2**70),
        ("extra", None, lambda _: 1),
        ("seen", None, lambda _: []),
        ("seen", 0, lambda leaf: leaf[1:]),
        ("seen", 0, lambda leaf: leaf.tolist()),
        ("seen", 0, lambda leaf: leaf + np.inf),
        ("outputs", 0, lambda leaf: leaf * np.nan),
        ("outputs", 0, lambda leaf: leaf - np.inf),
        ("outputs", 0, lambda leaf: leaf - 1000),
        ("outputs", 1, lambda leaf: leaf.astype(np.float64)),
        ("action", 0, lambda leaf: leaf * np.nan),
        ("action", 1, lambda leaf: leaf + np.int32(3)),
        ("action", 2, lambda leaf: leaf - np.int32(4)),
    ],
)
def test_a_bad_decision_is_refused(snapshot, decider, field, index, spoil):
    packed = copy.deepcopy(snapshot.pack(decider([step()], None)[0][1][SOLO]))
    holder, key = (packed, field) if index is None else (packed[field], index)
    holder[key] = spoil(None if field == "extra" else holder[key])
    pytest.raises(InvalidStepError, snapshot.unpack, packed).match("Bad decision")
