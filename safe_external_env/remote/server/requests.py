"""What each request of a client does to the server's env."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, NamedTuple

from ...core.episode_state import EpisodeState
from ...core.notices import printable
from ...core.reports import Outcome
from ...core.thread_calls import ThreadCalls
from ...env import SafeExternalEnv
from ...errors import SafeExternalEnvError
from ...multi_agent_env import SafeExternalMultiAgentEnv
from ...samplers.interface import handle_of
from ...values.converters import refusal
from .. import wire
from ..wire import Message
from .remote_driver import RemoteDriver
from .snapshots import SnapshotSender

MAX_REASON = 300  # Characters that are kept of why a client aborted an episode, or is paused.

_LONGEST_LATENCY = 1e6
_OVERRIDABLE = ("start_episode", "get_action", "log_action", "log_applied", "log_returns", "end_episode")
_MAY_LEAVE_OUT_AGENTS = ("reward", "info", "done", "applied")  # So an agent's null is the same as no entry.


class Requests:
    """Used on the server's loop, inside ``aio.call``: a method that waits suspends its task, and blocks nothing.

    Calls go through the env's own methods, so that a subclass's overrides apply.
    """

    def __init__(self, env: SafeExternalEnv, snapshots: SnapshotSender) -> None:
        self._env: Any = env
        self._handle = handle_of(env)
        self._driver = RemoteDriver(env)
        self._snapshots = snapshots
        self._overridden = {name for name in _OVERRIDABLE if _is_overridden(env, name)}
        self._threads = ThreadCalls(self._handle.clock)
        schema = self._handle.schema
        self._multi_agent = schema.multi_agent
        agents = [*(schema.observation.table or ()), *(schema.action.table or ())]
        self._agents_by_json_key = {str(agent): agent for agent in agents if str(agent) not in agents}

    def close(self) -> None:
        self._threads.close()

    def start(self, episode_id: str, message: Message, **options: Any) -> EpisodeState:
        """``options`` are those of ``RemoteDriver.start`` that depend on the client, and not on its message."""
        state: EpisodeState = self._call(
            "start_episode",
            self._driver.start,
            episode_id,
            message.get("training_enabled", True),
            timeout=message.get("timeout"),
            explore=message.get("explore"),
            **options,
        )
        return state

    def credit(self, episode_id: str, message: Message) -> None:
        """Take what came of the episode's previous action."""
        if message.get("unreceived") is True and message["type"] in ("end", "abort"):
            self._driver.note_unreceived(episode_id)
        applied = self._field(message, "applied")
        if applied is not None and message.get("late") is True:
            self._driver.log_fallback(episode_id, applied)
        elif applied is not None:
            self._call("log_applied", self._env.log_applied, episode_id, applied)
        reward, info = self._field(message, "reward"), self._field(message, "info")
        if self._multi_agent:
            flags = _done_flags(self._field(message, "done") or {})
            if reward or info or flags:
                self._call("log_returns", self._env.log_returns, episode_id, reward or {}, info, **flags)
        elif reward is not None:
            self._call("log_returns", self._env.log_returns, episode_id, reward, info)
        elif info is not None:
            self._driver.log_info(episode_id, info)

    def get_action(self, episode_id: str, message: Message) -> Any:
        return self._call("get_action", self._env.get_action, episode_id, self._field(message, "observation"))

    def log_action(self, episode_id: str, message: Message, client_times_out: bool) -> None:
        observation, action = self._field(message, "observation"), self._field(message, "action")
        if "decision" not in message:
            self._call("log_action", self._env.log_action, episode_id, observation, action)
            return
        decision = self._snapshots.read_decision(message["decision"])
        # While the learner updates, the reply is held back. The client then soon stops deciding, and so does not
        # pile up steps of weights that are about to be replaced.
        updating = not (self._handle.realtime or self._snapshots.sampling)
        log = partial(
            self._driver.log_decided,
            wait_until_read=updating,
            latency=latency_of(message),
            client_times_out=client_times_out,
        )
        self._call("log_action", log, episode_id, observation, action, decision)

    def end(self, episode_id: str, message: Message) -> None:
        observation, truncated = self._field(message, "observation"), message.get("truncated", False)
        self._call("end_episode", self._driver.end, episode_id, observation, truncated)

    def abort(self, episode_id: str, message: Message) -> None:
        observation, why = self._field(message, "observation"), ClientsAbort.of(message)
        self._driver.abort(episode_id, observation, why.reason, why.error, why.outcome, fault=why.fault)

    def keep_alive(self, episode_id: str) -> None:
        self._driver.keep_alive(episode_id)

    def _call(self, method: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call ``function``, which ends up in the env's ``method``.

        An override gets a thread. On the loop, one that waited for a lock or a database would stop every client.
        """
        if method in self._overridden:
            return self._threads.call(function, *args, **kwargs)
        return function(*args, **kwargs)

    def _field(self, message: Message, name: str) -> Any:
        value = message.get(name)
        if value is None or not self._multi_agent:
            return value
        if type(value) is not dict or not all(map(wire.is_agent_id, value)):
            raise refusal(name, "a dict by agent id", value, wire.AGENT_IDS)
        by_agent = {self._agents_by_json_key.get(key, key): part for key, part in value.items()}
        if name in _MAY_LEAVE_OUT_AGENTS:
            return wire.without_nulls(by_agent) or None
        return by_agent


def latency_of(step: Message) -> float | None:
    """Only figures depend on it, so one that makes no sense is left out, and costs no episode."""
    latency = step.get("latency")
    if isinstance(latency, (int, float)) and 0 <= latency < _LONGEST_LATENCY:
        return float(latency)
    return None


class ClientsAbort(NamedTuple):
    """Why a client gave an episode up, in the terms of the env's own aborts.

    Attributes:
        reason: The end of the sentence "It was aborted ...".
        error: For the report that the server's hook gets, which has no other place for a reason.
        fault: False if nothing went wrong, as for a pause, so that the server's ``max_aborts`` does not count it.
    """

    outcome: Outcome
    reason: str
    error: SafeExternalEnvError | None
    fault: bool = True

    @staticmethod
    def of(message: Message) -> ClientsAbort:
        reason, error = text_of(message, "reason"), text_of(message, "error")
        full_reason = f"by its client: {reason or error}" if reason or error else "by its client"
        if text_of(message, "outcome") in ("reaped", "evicted"):
            return ClientsAbort(Outcome(message["outcome"]), full_reason, None)
        report_error = SafeExternalEnvError(f"Aborted by its client: {error or reason}") if reason or error else None
        return ClientsAbort(Outcome.ABORTED, full_reason, report_error, message.get("fault") is not False)


def text_of(message: Message, name: str) -> str:
    text = message.get(name)
    return printable(text[:MAX_REASON]) if type(text) is str else ""


def _done_flags(done: dict[Any, Any]) -> dict[str, dict[Any, bool]]:
    """The keywords of a multi-agent ``log_returns``."""
    flags: dict[str, dict[Any, bool]] = {}
    for agent_id, ending in done.items():
        if type(ending) is not str or ending not in ("terminated", "truncated"):
            raise refusal("done", "'terminated' or 'truncated'", ending, "Pass one of those.")
        flags.setdefault(f"multiagent_{ending}_dict", {})[agent_id] = True
    return flags


def _is_overridden(env: SafeExternalEnv, name: str) -> bool:
    function = getattr(getattr(env, name), "__func__", None)
    return function not in (getattr(SafeExternalEnv, name), getattr(SafeExternalMultiAgentEnv, name))
