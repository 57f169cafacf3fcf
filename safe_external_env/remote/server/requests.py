"""What each request of a client does to the server's env. All of it runs through the asyncio bridge, and may wait."""

from __future__ import annotations

import asyncio
from typing import Any

from ...compat import channel
from ...core.capabilities import Feature
from ...core.get_action import Ask
from ...core.records import ByAgent, Record
from ...core.reports import Outcome
from ...core.turns import SOLO
from ...errors import InvalidStepError
from ...parts import Parts
from ...values.converters import refusal
from .. import wire
from ..wire import Message
from .feed import Feed

STEPS = frozenset({"get_action", "log_action", "end", "abort"})
_MAX_PADDED_TEXT = 2**22


class Requests:
    """Goes through the env's own methods, so that a subclass's overrides and every check apply."""

    def __init__(self, parts: Parts, feed: Feed) -> None:
        self._parts, self._feed = parts, feed
        self._env, self._lifecycle = parts.env, parts.lifecycle
        schema = parts.port.schema
        self._multi_agent = schema.multi_agent
        agents = [*(schema.observation.table or ()), *(schema.action.table or ())]
        self._as_text = {str(agent): agent for agent in agents if str(agent) not in agents}  # JSON's keys are text.

    def start(self, episode_id: str, message: Message, started_at: str) -> Record:
        records: list[Record] = []
        options = {key: message[key] for key in ("timeout", "explore") if message.get(key) is not None}
        trained = message.get("training_enabled", True)
        channel.call(self._env, "start_episode", episode_id, trained, _records=records, _line=started_at, **options)
        return records[-1]

    def credit(self, episode_id: str, message: Message) -> None:
        """Take what came of the previous action."""
        if message.get("applied") is not None:
            applied = self._field(message, "applied")
            if message.get("late") is True:
                self._fall_back(episode_id, self._parts.port.schema.actions(applied))
            else:
                self._env.log_applied(episode_id, applied)
        reward, info = self._field(message, "reward"), self._field(message, "info")
        if not self._multi_agent:
            if reward is not None:
                self._env.log_returns(episode_id, reward, info)
            elif info is not None:
                self._lifecycle.credit(episode_id, {}, self._parts.port.schema.infos(info))
            return
        flags: dict[str, dict[Any, bool]] = {}
        for agent_id, ending in (self._field(message, "done") or {}).items():
            if type(ending) is not str or ending not in ("terminated", "truncated"):
                raise refusal("done", "'terminated' or 'truncated'", ending, "Pass one of those.")
            flags.setdefault(f"multiagent_{ending}_dict", {})[agent_id] = True
        if reward or info or flags:
            self._env.log_returns(episode_id, reward or {}, info, **flags)

    def get_action(self, episode_id: str, message: Message) -> Any:
        return self._env.get_action(episode_id, self._field(message, "observation"))

    def log_action(self, episode_id: str, message: Message) -> None:
        observation, action = self._field(message, "observation"), self._field(message, "action")
        if message.get("decision") is None:
            self._env.log_action(episode_id, observation, action)
            return
        port = self._parts.port
        schema = port.schema
        decisions = {SOLO: self._feed.unpack(message["decision"])}
        actions = {SOLO: schema.policy_action.converter(SOLO)(action)}
        # Through an update the reply is held back, which holds the client near the weights that will train on it.
        in_step = not (port.realtime or self._feed.sampling)
        if in_step:
            asyncio.get_running_loop().call_soon(port.wake)
        observations = {episode_id: schema.observations(observation)}
        Ask(self._lifecycle, observations).given(actions, "policy", decisions, in_step).wait()

    def end(self, episode_id: str, message: Message) -> None:
        truncated = message.get("truncated", False)
        option = {} if truncated is False else {"truncated": truncated}
        channel.call(self._env, "end_episode", episode_id, self._field(message, "observation"), **option)

    def abort(self, episode_id: str, message: Message) -> None:
        observations = self._parts.port.schema.last_observations(self._field(message, "observation"))
        with self._lifecycle.lock:
            record = self._lifecycle.renew(episode_id)
            self._lifecycle.close_episode(record, Outcome.ABORTED, reason_of(message), None, observations)
        self._lifecycle.hooks.run(record)

    def keep_alive(self, episode_id: str, message: Message) -> None:
        self._lifecycle.keep_alive(episode_id)

    def _fall_back(self, episode_id: str, actions: ByAgent) -> None:
        with self._lifecycle.lock:
            record = self._lifecycle.renew(episode_id)
            self._lifecycle.capabilities.require(Feature.FALLBACKS)
            if record.given is None or actions.keys() != record.given.keys():
                raise InvalidStepError("A fallback replaces the last action, of every agent that had one. Send it so.")
            self._lifecycle.mark_late(record, actions)

    def _field(self, message: Message, name: str) -> Any:
        value = message.get(name)
        if value is None:
            return None
        if name not in ("info", "done") and type(value) in (list, dict):
            _refuse_long_text(value, name)
        if not self._multi_agent:
            return value
        if type(value) is not dict or not all(type(key) is int or wire.is_name(key) for key in value):
            remedy = f"An agent's id is an integer, or 1 to {wire.MAX_NAME} printable characters."
            raise refusal(name, "a dict by agent id", value, remedy)
        return {self._as_text.get(key, key): part for key, part in value.items()} if self._as_text else value


def reason_of(abort: Message) -> str:
    reason = abort.get("reason")
    return f"by its client: {reason[: wire.MAX_NAME]!a}" if type(reason) is str else "by its client"


def _refuse_long_text(value: Any, name: str) -> None:
    """NumPy would pad each item of a list to its longest text, and so make gigabytes of one message."""
    count, longest, level = 0, 0, [value]
    while level:
        values = [own for part in level for own in (part.values() if type(part) is dict else part)]
        level = []
        for own in values:
            count += getattr(own, "size", 1)
            if type(own) in (list, dict):
                level.append(own)
            elif type(own) in (str, bytes):
                longest = max(longest, len(own), 32)  # A number would become text too.
    if count > 1 and count * longest > _MAX_PADDED_TEXT:
        raise InvalidStepError(f"Bad {name}: it holds text among {count:,} values. Send numbers.")
