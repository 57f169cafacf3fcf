"""One client's connection: its episodes, the replies to its requests, and what becomes of them when it is lost."""

from __future__ import annotations

import asyncio
import itertools
from dataclasses import dataclass, field
from functools import partial
from typing import Callable

from ...core import aio
from ...core.episode_state import EpisodeState
from ...errors import (
    ActionTimeoutError,
    EpisodeClosedError,
    InvalidStepError,
    LinkError,
    SafeExternalEnvError,
    TooManyEpisodesError,
)
from ...samplers.interface import EnvHandle
from .. import wire
from ..wire import Message, WireError
from .client_errors import ClientErrors, is_clients_doing
from .connection import ServerConnection
from .episodes import ClientEpisode, QueuedRequest, TurnLimit, UnansweredEnds
from .pauses import RigPauses
from .remote_driver import RemoteDriver
from .requests import ClientsAbort, Requests, latency_of, text_of
from .rigs import Rig
from .snapshots import SnapshotSender

MAX_EPISODES = 10_000
MAX_UNANSWERED = 20_000
MAX_UNANSWERED_BYTES = 128 * 2**20

_ENDS = ("end", "abort")
_STEPS = ("get_action", "log_action", *_ENDS)  # These also say what came of the previous action.
_REQUESTS = ("start", *_STEPS, "keep_alive")


@dataclass
class SharedState:
    """What the sessions of one server have in common.

    Attributes:
        owners: Who is to hear when each open episode closes.
        stopped: The env has stopped. Set from any thread, before the env aborts its episodes.
        weights_version: Of the latest action that the server's own policy chose.
    """

    handle: EnvHandle
    driver: RemoteDriver
    requests: Requests
    snapshots: SnapshotSender
    pauses: RigPauses
    owners: dict[EpisodeState, tuple[ClientSession, ClientEpisode]] = field(default_factory=dict)
    stopped: bool = False
    weights_version: int | None = None

    def episode_closed(self, state: EpisodeState) -> None:
        if state in self.owners:
            session, episode = self.owners.pop(state)
            session.episode_closed(episode, state)


class ClientSession:
    """Used on the server's loop.

    Args:
        confirms_safe: The client says when each episode's hook has returned, and its slot is held until then.
        on_lost: Called with the reason, once the episodes are aborted.

    Attributes:
        steps_received: Requests with a reward. The client counts the same, so the difference is what was lost.
        holds_pauses: The client wants to hear of each pause, and tells of its own.
    """

    def __init__(
        self,
        shared: SharedState,
        connection: ServerConnection,
        number: int,
        rig: Rig,
        confirms_safe: bool,
        on_lost: Callable[[ClientSession, str], None],
    ) -> None:
        self.connection = connection
        self.rig = rig
        self.address = connection.peer
        self.steps_received = 0
        self.holds_pauses = False
        self._pause_told: Message | None = None
        self._shared = shared
        self._handle = shared.handle
        self._on_lost = on_lost
        self._errors = ClientErrors(number, shared.driver)
        self._limited = shared.driver.max_concurrent is not None
        self._holds_slots = confirms_safe and self._limited
        self._client_times_out = confirms_safe  # Clients that do the one do the other, as the protocol says.
        self._episodes: dict[str, ClientEpisode] = {}
        self._open_episodes = 0
        self._held_slots: dict[str, EpisodeState] = {}
        self._ends = UnansweredEnds(shared.handle)
        self._request_numbers = itertools.count()
        self._unanswered = 0
        self._unanswered_weight = 0
        self._turn_limit = TurnLimit(shared.handle)
        self._reports_latency = False

    def __str__(self) -> str:
        return f"{'rig' if self.rig.named else 'client'} {self.rig.name!r} at {self.address}"

    @property
    def tasks(self) -> list[asyncio.Task[None]]:
        return [episode.task for episode in self._episodes.values() if episode.task]

    def count_lost(self, steps: int) -> None:
        if steps:
            self.rig.lost_steps += steps
            self._handle.lifecycle.count("lost_steps", steps)

    def tell_pause(self) -> None:
        """Tell the client whether its starts are paused or held, unless it knows."""
        if not self.holds_pauses:
            return
        notice = {
            "type": "pause",
            "reason": self._shared.pauses.reason(self.rig.name),
            "held": self._handle.lifecycle.starts_held,
        }
        if notice != self._pause_told:
            self._pause_told = notice
            self.connection.send(notice)

    # What comes from the connection, and from the env

    def receive(self, message: Message, weight: int) -> None:
        kind = message["type"]
        if kind in _REQUESTS:
            self._queue(_episode_name(message), message, weight)
        elif kind == "safe":
            self._confirm_safe(_episode_name(message))
        elif kind == "own_pause":
            self._note_own_pause(text_of(message, "reason"))
        elif kind == "get_policy":
            self._shared.snapshots.send(self.connection, only_if_new=message.get("wait") is True)
        elif kind in ("status", "pause", "resume"):
            raise WireError(f'Only an operator may ask for {kind}. Say "operator": true in the hello, with its token.')
        elif kind != "beat":
            raise WireError(f"There is no request {kind[:40]!a}. There are {', '.join(sorted(_REQUESTS))}.")

    def lost(self, reason: str) -> None:
        episodes = list(self._episodes.values())
        self._episodes.clear()
        states = [episode.state for episode in episodes if episode.state and not episode.state.report]
        text = f"The connection to the {self} is lost: {reason}."
        self._handle.abort(states, LinkError(text))
        for state in self._held_slots.values():  # The client makes its device safe when it notices the loss.
            self._shared.driver.release_slot(state)
        self._held_slots.clear()
        for episode in episodes:
            self.count_lost(sum(_has_reward(request.message) for request in episode.queue))
            episode.queue.clear()
            if episode.task:
                episode.task.cancel()
        self._shared.snapshots.forget(self.connection)
        self._on_lost(self, reason)
        if states and not self._shared.stopped:
            self._handle.notices.rationed("connection", f"{text} Its open episodes ({len(states)}) are aborted.")

    def episode_closed(self, episode: ClientEpisode, state: EpisodeState) -> None:
        assert state.ending is not None
        report = state.ending.report
        episode.state = None
        self._open_episodes -= 1
        self.rig.episode_closed(state)
        self._forget_if_done(episode)
        if episode.closed_by_client or self._shared.stopped:  # At a stop, the connection closes instead.
            return
        self.tell_pause()  # First, or the slot that this frees on the rig could go to a start that waits there.
        reason = self._errors.reason(report.outcome, state.reason, episode.name)
        notice = {
            "type": "closed",
            "episode": episode.name,
            "outcome": report.outcome.value,
            "reason": reason,
            "fault": state.ending.fault,
            "message": f"The server closed the episode: it was {report.outcome} {reason}.",
        }
        if isinstance(report.error, ActionTimeoutError):
            notice.update(error=ActionTimeoutError.__name__, message=str(report.error))
        self.connection.send(notice)

    def _queue(self, name: str, message: Message, weight: int) -> None:
        self._unanswered += 1
        self._unanswered_weight += weight
        if self._unanswered > MAX_UNANSWERED or self._unanswered_weight > MAX_UNANSWERED_BYTES:
            raise WireError(
                f"More than {MAX_UNANSWERED:,} requests, or {MAX_UNANSWERED_BYTES // 2**20} MiB of them, are "
                "unanswered. Wait for replies before you send more."
            )
        self._count_arrival(message)
        if name not in self._episodes:
            self._episodes[name] = ClientEpisode(name, self._errors.id_in_env(name))
        episode = self._episodes[name]
        if message["type"] == "abort":
            self._abort_early(episode, message)
        request = QueuedRequest(next(self._request_numbers), message, weight)
        if self._limited and message["type"] in _ENDS:
            self._ends.add(request.number)
        episode.queue.append(request)
        if episode.task is None:
            episode.task = asyncio.ensure_future(aio.call(self._run_requests, episode))

    def _abort_early(self, episode: ClientEpisode, abort: Message) -> None:
        """End a wait whose result nobody wants any more, which would hold the abort back."""
        if episode.running == "start" and not episode.queue and episode.task:
            # It would open after a pause or a long wait, and might evict a live episode to do so.
            episode.start_given_up = True
            episode.task.cancel()
        # A wait for an action would keep its slot through a whole update.
        tells_of_last_action = any(name in abort for name in ("reward", "applied", "info"))
        if episode.state and episode.running == "get_action" and not episode.queue and not tells_of_last_action:
            episode.closed_by_client = True
            why = ClientsAbort.of(abort)
            self._handle.abort([episode.state], why.error, why.reason, outcome=why.outcome, fault=why.fault)

    def _confirm_safe(self, name: str) -> None:
        """It does not wait its turn behind the episode's steps: the env frees no slot before the episode closes."""
        if name in self._held_slots:
            self._shared.driver.release_slot(self._held_slots.pop(name))
        elif name in self._episodes:  # It was sent without waiting for the reply to the start.
            self._episodes[name].safe = True

    def _note_own_pause(self, reason: str) -> None:
        if reason:
            self.rig.own_pauses[self.address] = reason
            self._handle.notices.rationed("own pause", f"The {self} has paused itself: {reason}")
        else:
            self.rig.own_pauses.pop(self.address, None)

    def _count_arrival(self, message: Message) -> None:
        if _has_reward(message):
            self.steps_received += 1
        if message["type"] in ("get_action", "log_action"):
            self.rig.stepped()
        if message["type"] == "get_action":
            self.rig.mode = "remote"
        elif "decision" in message:
            self.rig.mode = "local"
        if message.get("late") is True and "applied" in message:
            self.rig.late_steps += 1
        latency = latency_of(message)
        if latency is not None:
            self._reports_latency = True
            self.rig.latencies.append(latency)

    # Running requests. These run inside aio.call, so each wait suspends the episode's task and lets the loop go on.

    def _run_requests(self, episode: ClientEpisode) -> None:
        while episode.queue:
            request = episode.queue[0]
            if request.message["type"] == "start":
                self._ends.wait_for_those_before(request.number)
            episode.queue.popleft()
            episode.running = request.message["type"]
            self._answer(episode, request.message)
            episode.running = None
            self._ends.discard(request.number)
            self._unanswered -= 1
            self._unanswered_weight -= request.weight
            if episode.queue:
                self._turn_limit.wait_for_turn()
        episode.task = None
        self._forget_if_done(episode)
        if not self._unanswered:  # No other reply is coming that could share the frame.
            self.connection.flush()

    def _forget_if_done(self, episode: ClientEpisode) -> None:
        if episode.state is None and episode.task is None:
            self._episodes.pop(episode.name, None)

    def _answer(self, episode: ClientEpisode, message: Message) -> None:
        credited = False
        try:
            if message["type"] in _STEPS:
                self._shared.requests.credit(episode.episode_id, message)
                credited = True
            self.connection.send(self._perform(episode, message))
        except Exception as error:
            self._answer_with_error(episode, message, error, step_lost=_has_reward(message) and not credited)

    def _perform(self, episode: ClientEpisode, message: Message) -> Message:
        kind, requests = message["type"], self._shared.requests
        if kind == "get_action":
            return self._get_action(episode, message)
        if kind == "start":
            return self._start_unless_given_up(episode, message)
        if kind == "log_action":
            requests.log_action(episode.episode_id, message, self._client_times_out)
            self._note_weights_version(episode)
        elif kind == "end":
            episode.closed_by_client = True
            requests.end(episode.episode_id, message)
        elif kind == "abort":
            episode.closed_by_client = True
            requests.abort(episode.episode_id, message)
        else:
            requests.keep_alive(episode.episode_id)
        return {"type": "ok", "episode": episode.name}

    def _start_unless_given_up(self, episode: ClientEpisode, message: Message) -> Message:
        if episode.queue and episode.queue[0].message["type"] == "abort":  # It came before the start could wait.
            message = {**message, "timeout": 0}
        try:
            return self._start(episode, message)
        except asyncio.CancelledError:
            if self.connection.ended or not episode.start_given_up:
                raise
            return _error_reply(episode, EpisodeClosedError(f"Episode {episode.name!r} was aborted before it started."))
        finally:
            episode.start_given_up = False

    def _start(self, episode: ClientEpisode, message: Message) -> Message:
        if len(self._episodes) > MAX_EPISODES:
            text = f"A client may have {MAX_EPISODES:,} episodes open. End some, or add a client."
            return _error_reply(episode, TooManyEpisodesError(text))
        if episode.state and not episode.state.report:  # The env would not notice, if an override makes up the ids.
            text = f"Episode {episode.name!r} is already started. Pass another id."
            return _error_reply(episode, InvalidStepError(text))
        if episode.state:
            self._shared.episode_closed(episode.state)
        state = self._shared.requests.start(
            episode.episode_id,
            message,
            started_at=f"the client at {self.address.rpartition(':')[0]}",
            rig=self.rig.name,
            hold_slot=self._holds_slots,
            pause_reason=partial(self._shared.pauses.reason, self.rig.name),
        )
        episode.state, episode.episode_id = state, state.episode_id  # An override may have changed the id.
        episode.closed_by_client = False
        self._open_episodes += 1
        self.rig.open_episodes += 1
        self._shared.owners[state] = (self, episode)
        if self.connection.ended:  # It ended while an override ran on its thread.
            self._handle.abort([state], LinkError(f"The connection to the {self} is lost."))
        if self.connection.ended or episode.safe:
            self._shared.driver.release_slot(state)
        elif self._holds_slots:
            if episode.name in self._held_slots:  # The id is used again, so no `safe` could name the earlier episode.
                self._confirm_safe(episode.name)
            self._held_slots[episode.name] = state
        if state.report is not None:  # It closed before it had an owner to tell.
            self.connection.loop.call_soon(self._shared.episode_closed, state)
        self.tell_pause()  # First, or a rig that has just been resumed would give this start up.
        return {"type": "ok", "episode": episode.name}

    def _get_action(self, episode: ClientEpisode, message: Message) -> Message:
        asked_at = self._handle.clock.now()
        action = self._shared.requests.get_action(episode.episode_id, message)
        if not self._reports_latency:  # The client's own figure is better, since it has the round trip in it.
            self.rig.latencies.append(self._handle.clock.now() - asked_at)
        reply = {"type": "action", "episode": episode.name, "action": action}
        version = self._note_weights_version(episode)
        if version is not None:
            reply["weights_version"] = self._shared.weights_version = version
        return reply

    def _note_weights_version(self, episode: ClientEpisode) -> int | None:
        version = episode.state.weights_version if episode.state else None
        if version is not None:
            self.rig.weights_version = version
        return version

    def _answer_with_error(self, episode: ClientEpisode, message: Message, error: Exception, step_lost: bool) -> None:
        if step_lost:
            self.count_lost(1)
        if self._shared.stopped:  # The connection is about to close. The client then waits for the next server.
            return
        if isinstance(error, EpisodeClosedError) and episode.state and episode.state.report:
            # The notice goes first. From the error alone, the rig would take a pause or an eviction for its own fault.
            self._shared.episode_closed(episode.state)
        if not is_clients_doing(error):
            self._handle.notices.rationed("request", f"A request of the {self} failed.", error)
        worded = self._errors.error(error, episode.name, self._open_episodes)
        already_over = message["type"] == "abort" and isinstance(error, EpisodeClosedError)
        reply = {"type": "ok", "episode": episode.name} if already_over else _error_reply(episode, worded)
        self.connection.send({**reply, "lost": True} if step_lost else reply)
        # Later steps may be on their way, and would be paired with the wrong observations.
        if message["type"] in _STEPS and episode.state and not already_over:
            episode.closed_by_client = False
            self._handle.abort([episode.state], worded)


def _episode_name(message: Message) -> str:
    name = message.get("episode")
    if not wire.is_name(name):
        raise WireError(f'A request needs an "episode": an id of 1 to {wire.MAX_NAME} printable characters.')
    return str(name)


def _has_reward(message: Message) -> bool:
    return "reward" in message


def _error_reply(episode: ClientEpisode, error: SafeExternalEnvError) -> Message:
    reply: Message = {"type": "error", "episode": episode.name, "error": type(error).__name__, "message": str(error)}
    if isinstance(error, TooManyEpisodesError) and error.paused:
        reply["paused"] = True
    return reply
