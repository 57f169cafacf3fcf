"""Programs that once went wrong over a connection. The server's sampler must see what one in their process sees."""

import contextlib
import enum
import threading

import numpy as np
import pytest
from gymnasium import spaces

from safe_external_env import EpisodeClosedError, PolicyClient, SafeExternalEnv, SafeExternalMultiAgentEnv
from safe_external_env.core.turns import SOLO
from safe_external_env.samplers.interface import handle_of
from testkit.clock import Call
from testkit.envs import ACTIONS, OBSERVATIONS, eventually, obs
from testkit.servers import PATIENCE, MultiServer, Server, answering, echo


class Side(str, enum.Enum):
    LEFT = "left"


class Seat(enum.IntEnum):
    NORTH = 3


def seen_by_sampler(program, remote, several=False, spaces=(ACTIONS, OBSERVATIONS), policy=echo):
    if remote:
        env = (MultiServer if several else Server)(*spaces)
    else:
        env = (SafeExternalMultiAgentEnv if several else SafeExternalEnv)(*spaces)
        env.reports, env.run = [], lambda: handle_of(env).supervisor.stopped.wait()
        env.on_episode_closed = env.reports.append
    with answering(env, policy), PolicyClient(env.address, "remote") if remote else contextlib.nullcontext(env) as own:
        program(own, own.start_episode())
        eventually(lambda: env.reports and env.steps and env.steps[-1].last)
        assert not env.episode_stats().lost_steps
    [report] = env.reports
    turns = [{agent: tuple(turn) for agent, turn in step.turns.items()} for step in env.steps]
    return report.outcome, report.steps, turns


def assert_same(program, **options):
    here, there = (seen_by_sampler(program, remote, **options) for remote in (False, True))
    np.testing.assert_equal(there, here)
    assert here[0] == "ended"


@pytest.mark.parametrize("several", [False, True])
@pytest.mark.parametrize("truncated", [False, True])
@pytest.mark.parametrize("reward", [None, 2.0])
def test_an_end_while_an_action_is_awaited(several, truncated, reward):
    def each(value):
        return {"a": value, "b": value} if several else value

    def slow_for_two(step):
        if step.number == 1:
            asked.set()
            assert ended.acquire(timeout=PATIENCE)
        return echo(step)

    def program(env, episode):
        asked.clear()
        env.get_action(episode, each(obs(1)))
        env.log_returns(episode, each(1.0))
        waiting = Call(env.get_action, episode, each(obs(2)))
        assert asked.wait(PATIENCE)
        if reward:
            env.log_returns(episode, {"a": reward} if several else reward)
        env.end_episode(episode, each(obs(3)), truncated=truncated)
        ended.release()
        pytest.raises(EpisodeClosedError, waiting.result)

    asked, ended = threading.Event(), threading.Semaphore(0)
    assert_same(program, several=several, policy=slow_for_two)


@pytest.mark.parametrize("applied", [False, True])
def test_an_agent_that_is_done_before_it_has_acted(applied):
    def program(env, episode):
        env.log_returns(episode, {}, multiagent_terminated_dict={"b": True})
        env.log_action(episode, {"a": obs(1), "b": obs(1)}, {"a": 1, "b": 1})
        if applied:
            env.log_applied(episode, {"a": 2, "b": 2})
        env.end_episode(episode, {})

    assert_same(program, several=True)


@pytest.mark.parametrize(
    "agent", [np.str_("fox"), np.int8(4), np.True_, True, 0.5, Side.LEFT, Seat.NORTH, (1, np.str_("fox"))], ids=repr
)
def test_an_agents_id_of_any_plain_kind(agent):
    def program(env, episode):
        [(returned, action)] = env.get_action(episode, {agent: obs(7)}).items()
        assert returned is agent and action == 7
        env.log_returns(episode, {agent: 1.0}, {agent: {"x": 1}})
        env.end_episode(episode, {agent: obs(8)})

    assert_same(program, several=True)


@pytest.mark.parametrize("key", [("arm", 1), (("arm", 1), "tip"), np.str_("arm"), np.int64(2), Side.LEFT], ids=repr)
def test_a_dict_space_with_such_a_key(key):
    def program(env, episode):
        assert env.get_action(episode, {key: 2}) == {key: 1}
        env.end_episode(episode, {key: 0})

    space = spaces.Dict({key: spaces.Discrete(3)})
    assert_same(program, spaces=(space, space), policy=lambda step: {SOLO: {key: 1}})
