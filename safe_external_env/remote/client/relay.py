"""The sampler behind a client's handle: it passes the env's starts and steps to the server, and the answers back."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections import deque
from functools import partial

from ...core.capabilities import Capabilities, Feature
from ...core.episode_state import EpisodeState, Step
from ...core.hooks import HOOK_GRACE
from ...core.loop_waker import LoopWaker
from ...core.reports import LEAK_OUTCOMES, Outcome
from ...core.turns import SOLO
from ...errors import EpisodeClosedError, InvalidStepError, LinkError, SafeExternalEnvError, UnsupportedError
from ...samplers.interface import STOPS, EnvHandle
from .. import wire
from ..wire import Message
from . import messages
from .admission import Admission
from .dialer import ClientConnection, Dialer
from .events import EnvEvent, EnvEvents, EpisodeClosed
from .in_flight import InFlight, RelayedEpisode, SentRequest
from .local import LocalPolicy
from .pauses import ClientPauses
from .shared_event import finish

# The window: how many requests may be unanswered before further steps wait here.
WINDOW = 4096
# For steps that are decided here, unless the server is realtime. More would come from weights that have grown old.
LOCAL_WINDOW = 256
# Once the env has stopped. The server can count a step that it was sent, but not one that stayed here.
FINAL_WINDOW = 16_384
WINDOW_BYTES = 32 * 2**20

# Steps that are decided here wake the loop only in batches. A smaller batch is sent after so many seconds.
# The time adapts to the driver's pace: encoding holds the GIL, and at 1 kHz twenty steps would take a whole tick.
_SHORTEST_BATCHING, _LONGEST_BATCHING = 0.002, 0.02
_STEPS_IN_SMALL_BATCH = 2
_LONGEST_ROUND_TRIP = 2.0  # That a start waits for, past its timeout.


class Relay:
    """It outlives each connection, and never sends a step twice. Once built, it is used on the link's loop.

    Attributes:
        connection: The one on which episodes can start, if there is one.
        stopped: Done once the env has stopped, and all its steps have been taken.
        drained: Done once, after that, the server has answered them all, or there is no server to answer.
        steps: How many with a reward were ever taken. The hello tells the server, which counts those that it missed.
        unreported: How many of those were lost since the last welcome.
    """

    def __init__(
        self,
        handle: EnvHandle,
        dialer: Dialer,
        loop: asyncio.AbstractEventLoop,
        local: LocalPolicy | None,
        episodes: int | None,
    ) -> None:
        self.handle = handle
        self.local = local
        self.connection: ClientConnection | None = None
        self.stopped: asyncio.Future[None] = loop.create_future()
        self.drained: asyncio.Future[None] = loop.create_future()
        self.steps = 0
        self.unreported = 0
        self._dialer = dialer
        self._loop = loop
        self._multi_agent = handle.schema.multi_agent
        self._own_action_timeout = handle.lifecycle.action_timeout
        self._numbers = itertools.count(1)
        self._failure: BaseException | None = None
        self._backlog: deque[EnvEvent | Step] = deque()  # Taken from the env, in the order of the driver's calls.
        self._unsent_starts: dict[EpisodeState, Admission] = {}  # They wait for a connection.
        self._in_flight = InFlight()
        self._local_window = LOCAL_WINDOW
        self._window_is_full = False
        self._batch_timer: asyncio.TimerHandle | None = None
        self._batching = _LONGEST_BATCHING
        self._steps_at_last_batch = 0
        self._wake = LoopWaker(loop, self.forward).wake
        self.events = EnvEvents(self._wake)
        self._capabilities = Capabilities("The client", overlapping=True, episodes=episodes, admit=self._admit)
        self.pauses = ClientPauses(handle, loop)
        handle.lifecycle.listen(self.events)
        handle.attach(self._capabilities)
        self._wake()

    def connected(self, connection: ClientConnection) -> None:
        self.connection = connection
        self.unreported = 0
        self.pauses.connected(connection)
        lacks = connection.welcome["lacks"]
        self._capabilities.lacks = {
            feature: partial(_unsupported_by_server, lacks[feature.name.lower()])
            for feature in Feature
            if feature.name.lower() in lacks
        }
        # The driver is held to the server's action_timeout too. The server alone cannot stop a run of fallbacks.
        bounds = (self._own_action_timeout, connection.welcome.get("action_timeout"))
        self.handle.lifecycle.action_timeout = min((bound for bound in bounds if bound is not None), default=None)
        self._local_window = WINDOW if connection.welcome["realtime"] else LOCAL_WINDOW
        self._backlog.extend(self._unsent_starts.values())
        self._unsent_starts.clear()
        self.forward()

    def lost(self, error: LinkError) -> None:
        """Abort the episodes that the server had started, and count the steps that it may not have got."""
        episodes = list(self._in_flight.by_state.values())
        self.connection = None
        self._in_flight = InFlight()
        self.handle.abort([episode.state for episode in episodes if episode.open_on_server], error)
        unanswered = [request for episode in episodes for request in episode.unanswered]
        self.handle.step_queue.forget([request.awaited for request in unanswered if request.awaited is not None])
        self._count_lost(sum(1 for request in unanswered if request.has_reward))
        for episode in episodes:
            self._stop_deciding(episode)
            if episode.admission is not None and not episode.closed:
                self._keep_for_next_connection(episode.admission)
        self.pauses.lost()  # After the aborts, or a start that the lost server had admitted could open.
        self._hold_waiting_starts()
        self.forward()

    def fail_starts(self, error: BaseException) -> None:
        """Have every start that is waiting, and every later one, raise ``error``."""
        self._failure = error
        for admission in self._waiting_starts():
            admission.resolve(error)
        self._unsent_starts.clear()

    def forward(self) -> None:
        """Take what the env has, and send as much of it as the window has room for."""
        self._send_backlog()
        # While the server is behind, steps stay in the env, which makes its driver wait. But with no episode open no
        # more can come, and only a take tells whether the env has stopped.
        takes = not self._backlog or not self.handle.lifecycle.stats().open
        if takes:
            self._take_from_env()
            self._send_backlog()
        if self.connection is not None:
            self.connection.flush()
        if self.local is not None and self.local.active:
            self.local.allow(0 if self._backlog else max(self._local_window - self._in_flight.requests, 0))
            if self.local.has_episodes and self._batch_timer is None:
                self._batch_timer = self._loop.call_later(self._batching, self._send_small_batch)
        if self.stopped.done():
            self._see_if_drained()
        elif takes:
            self.handle.step_queue.notify(self._wake)

    def receive(self, message: Message) -> None:
        kind = message["type"]
        if kind == "policy" and self.local is not None:
            self.local.offer(message)
        elif kind in ("pause", "resume"):
            self.pauses.receive(message)
            self._hold_waiting_starts()
        episode = self._in_flight.by_name.get(message.get("episode", ""))
        if episode is None or self.connection is None or kind not in ("ok", "action", "error", "closed"):
            return
        if kind == "closed":
            self._close_as_the_server_did(episode, message)
        else:
            self._take_reply(episode, message)
            self._finish_if_safe(episode)
            if self._backlog or self.stopped.done():  # The window has room again, or this may be the last reply.
                self._wake(on_loop=True)

    def keep_alive(self) -> None:
        """Renew the server's lease of each episode whose driver is waiting, or has called since its last renewal."""
        for episode in list(self._in_flight.by_state.values()):
            if episode.closed or episode.unanswered:
                continue
            waits = episode.state.opened_at is None or episode.state.progress.pending  # For a slot, or an action.
            if waits or episode.state.last_call != episode.renewed_for:
                episode.renewed_for = episode.state.last_call
                self._send(episode, {"type": "keep_alive", "episode": episode.name})

    def _waiting_starts(self) -> list[Admission]:
        sent = [episode.admission for episode in self._in_flight.by_state.values()]
        return [item for item in [*self._unsent_starts.values(), *self._backlog, *sent] if isinstance(item, Admission)]

    def _hold_waiting_starts(self) -> None:
        for admission in self._waiting_starts():
            admission.hold(self.handle.lifecycle.starts_held)

    # In the thread that starts an episode

    def _admit(self, state: EpisodeState, timeout: float | None) -> Admission:
        return Admission(
            state,
            timeout,
            self.handle.clock,
            send=self.events.post,
            answer_is_due=self._answer_is_due,
            too_late=self._start_too_late,
            grace=HOOK_GRACE + min(self._dialer.link_timeout, _LONGEST_ROUND_TRIP),
        )

    def _answer_is_due(self, state: EpisodeState) -> bool:
        return state in self._in_flight.by_state or (self.connection is not None and not self._window_is_full)

    def _start_too_late(self) -> LinkError:
        why = self._dialer.trouble if self.connection is None else "it is behind, perhaps with an update of the learner"
        return LinkError(
            f"The server at {self._dialer.name} did not start the episode in time: {why}. See that the trainer runs, "
            "or pass a longer timeout."
        )

    # From the env to the server

    def _take_from_env(self) -> None:
        # The events are read before the steps, and queued after them. So a close never overtakes its episode's steps.
        events = self.events.take()
        try:
            self._backlog.extend(self.handle.take(deadline=0, bulk=True))
        except STOPS as stop:
            finish(self.stopped)
            self.fail_starts(stop)
        except Exception as error:  # The local policy gave a driver's thread a bad action, which aborted its episode.
            assert self.local is not None
            self.local.distrust(error)
            self.events.put_back(events)  # The steps that they follow are still unread.
            return
        self._backlog.extend(events)

    def _send_small_batch(self) -> None:
        self._batch_timer = None
        steps, self._steps_at_last_batch = self.steps - self._steps_at_last_batch, self.steps
        factor = 0.8 if steps > _STEPS_IN_SMALL_BATCH else 1.25
        self._batching = min(max(factor * self._batching, _SHORTEST_BATCHING), _LONGEST_BATCHING)
        self.forward()

    def _see_if_drained(self) -> None:
        # To disconnect frees the server's slots, so it must wait for the hooks too.
        busy = self._backlog or self.events or self._in_flight.requests or not self.events.hooks_finished.is_set()
        if not busy:
            finish(self.drained)

    def _send_backlog(self) -> None:
        while self._backlog:
            item = self._backlog[0]
            self._window_is_full = isinstance(item, Step) and not self._has_room_for(item)
            if self._window_is_full:
                return
            self._backlog.popleft()
            if isinstance(item, Step):
                self._send_step(item)
            elif isinstance(item, Admission):
                self._send_start(item)
            elif isinstance(item, EpisodeClosed):
                self._send_close(item.state)
            else:
                self._send_safe(item.state)

    def _has_room_for(self, step: Step) -> bool:
        if self.stopped.done():
            window = FINAL_WINDOW
        elif self.local is not None and self.local.decides(step.episode):
            window = self._local_window
        else:
            window = WINDOW
        return self._in_flight.requests < window and self._in_flight.weight < WINDOW_BYTES

    def _send_start(self, admission: Admission) -> None:
        if self.connection is None or self._failure is not None:
            self._keep_for_next_connection(admission)
            return
        admission.hold(self.handle.lifecycle.starts_held)
        state = admission.state
        # The server remembers the id of a start that was given up here. With a number, that id can be tried again.
        suffix = f"#{next(self._numbers)}"
        own_id = state.episode_id if wire.is_name(state.episode_id) else ""
        episode = RelayedEpisode(admission, own_id[: wire.MAX_NAME - len(suffix)] + suffix)
        self._in_flight.add(episode)
        if self.local is not None:
            self.local.add_episode(state)
        options = {"training_enabled": state.training_enabled, "explore": state.explore}
        self._send(episode, {"type": "start", "episode": episode.name, "timeout": admission.time_left(), **options})

    def _keep_for_next_connection(self, admission: Admission) -> None:
        if self._failure is None:
            self._unsent_starts[admission.state] = admission
        else:
            admission.resolve(self._failure)

    def _send_step(self, step: Step) -> None:
        has_reward = messages.has_reward(step)
        if has_reward:
            self.steps += 1
        episode = self._in_flight.by_state.get(step.episode)
        if episode is not None and not episode.closed:
            try:
                self._send_step_request(episode, step, has_reward)
                return
            except Exception as error:
                self._abort_for_unsent_step(episode, error)
        self.handle.step_queue.forget([step])
        if has_reward:
            self._count_lost(1)

    def _send_step_request(self, episode: RelayedEpisode, taken: Step, has_reward: bool) -> None:
        """A step that has or gets its action here is answered at once. Any other waits for the server's reply."""
        step = taken
        if taken.needs_answer and self.local is not None:
            step = self.local.decide(taken)
        message = messages.step_request(step, episode, self._multi_agent, step.episode in self.events.terminated)
        version = None
        if self.local is not None and step.chooser == "policy":
            message["decision"] = self.local.pack(step)
            version = message["decision"]["version"]
        latency = self.events.take_latency(step.episode)
        if latency is not None:
            message["latency"] = latency
        awaited = None
        if taken.needs_answer and step.actions is None:
            awaited = taken
        elif taken.needs_answer and step.actions is not None:
            self.handle.answer([taken], [step.actions], version)
        self._send(episode, message, awaited, has_reward)
        episode.closed = step.last
        episode.steps_sent += 1
        episode.last_observed = set(step.turns)

    def _abort_for_unsent_step(self, episode: RelayedEpisode, error: Exception) -> None:
        if not isinstance(error, SafeExternalEnvError):
            error = InvalidStepError(f"The step cannot be sent to the server: {error}")
        self._send(episode, messages.failure_request(error, episode.name))
        episode.closed = True
        self._abort_here(episode, error, raised=True)
        self.handle.notices.rationed("unsent", f"Episode {episode.state.episode_id!r} is aborted. {error}")

    def _send_close(self, state: EpisodeState) -> None:
        """Usually its last step has told the server already. It has none if it had no action, or never opened."""
        self._unsent_starts.pop(state, None)
        episode = self._in_flight.by_state.get(state)
        if episode is not None and not episode.closed:
            self._send(episode, messages.close_request(episode, state in self.events.terminated))
            episode.closed = True

    def _send_safe(self, state: EpisodeState) -> None:
        self.events.forget(state)
        episode = self._in_flight.by_state.get(state)
        if episode is not None:
            episode.safe = True
            self._stop_deciding(episode)
            self._finish_if_safe(episode)

    def _finish_if_safe(self, episode: RelayedEpisode) -> None:
        """Let the server give the episode's slot to another, and forget the episode once all its replies are in."""
        if not episode.safe:
            return
        assert self.connection is not None
        if episode.holds_slot:
            self.connection.send({"type": "safe", "episode": episode.name})
        episode.holds_slot = False
        if not episode.unanswered:
            self._in_flight.remove(episode)

    def _send(
        self, episode: RelayedEpisode, message: Message, awaited: Step | None = None, has_reward: bool = False
    ) -> None:
        connection = self.connection
        assert connection is not None
        data = connection.encoder.encode(message)
        if len(data) > wire.MAX_MESSAGE_BYTES:
            raise ValueError(f"it has more than {wire.MAX_MESSAGE_BYTES // 2**20} MiB. Make it smaller.")
        # A start may be waiting for a slot that only later steps will free. If it, or what is queued behind it,
        # filled the window, those steps would never be sent.
        weight = 0 if episode.admission is not None else wire.weigh(message, len(data))
        self._in_flight.sent(episode, SentRequest(weight, awaited, has_reward, "decision" in message))
        connection.send_encoded(data)

    # From the server to the env

    def _take_reply(self, episode: RelayedEpisode, reply: Message) -> None:
        request = self._in_flight.answered(episode)
        if reply.get("lost"):
            self.handle.lifecycle.count("lost_steps", 1)  # The server has counted it too, so it is not unreported.
        error = messages.error_of(reply) if reply["type"] == "error" else None
        if episode.admission is not None:
            if error is None:
                episode.holds_slot = True
            else:
                episode.closed = True
            episode.admission.resolve(error)
            episode.admission = None
        elif error is not None:
            self._take_refusal(episode, request, error)
        elif request.awaited is not None:
            chosen = reply["action"] if self._multi_agent else {SOLO: reply["action"]}
            # The driver gets its own ids back, and not the plain ones that equal them.
            actions = {agent_id: chosen[agent_id] for agent_id in request.awaited.turns if agent_id in chosen}
            with contextlib.suppress(InvalidStepError):  # For a bad action, the handle has aborted the episode.
                self.handle.answer([request.awaited], [actions], reply.get("weights_version"))

    def _take_refusal(self, episode: RelayedEpisode, request: SentRequest, error: SafeExternalEnvError) -> None:
        if episode.state.report is not None and not isinstance(error, EpisodeClosedError):
            self.handle.notices.rationed("refused", f"The server refused a step of a closed episode: {error}")
        self._abort_here(episode, error, raised=True)
        if request.awaited is not None:
            self.handle.step_queue.forget([request.awaited])
        if self.local is not None and request.decided_here and isinstance(error, InvalidStepError):
            self.local.distrust(error)

    def _close_as_the_server_did(self, episode: RelayedEpisode, notice: Message) -> None:
        self._stop_deciding(episode)
        if notice["outcome"] in LEAK_OUTCOMES:
            reason = f"by the server {notice.get('reason', '')}".rstrip()
            self.handle.abort([episode.state], None, reason, outcome=Outcome(notice["outcome"]))
        else:
            error, fault = messages.error_of(notice), notice.get("fault") is not False
            self.handle.abort([episode.state], error, raised="error" in notice, fault=fault)

    def _abort_here(self, episode: RelayedEpisode, error: BaseException, raised: bool) -> None:
        """Its remaining steps are sent all the same, so that the server counts them as lost."""
        self._stop_deciding(episode)
        self.handle.abort([episode.state], error, raised=raised)

    def _stop_deciding(self, episode: RelayedEpisode) -> None:
        if self.local is not None:
            self.local.remove_episode(episode.state)

    def _count_lost(self, steps: int) -> None:
        if steps:
            self.unreported += steps
            self.handle.lifecycle.count("lost_steps", steps)


def _unsupported_by_server(servers_text: str, problem: str) -> UnsupportedError:
    return UnsupportedError(f"On the server: {servers_text}")
