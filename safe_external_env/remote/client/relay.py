"""The sampler behind a client's port: it passes the env's starts and steps to the server, and the answers back."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections import deque
from functools import partial
from typing import Any, Callable, NamedTuple

from ... import errors
from ...core.capabilities import Capabilities, Feature
from ...core.doorbell import Doorbell
from ...core.records import Record, Step
from ...core.reports import Outcome
from ...core.turns import SOLO
from ...errors import EpisodeClosedError, InvalidStepError, LinkError, SafeExternalEnvError, UnsupportedError
from ...port import STOPS, Port
from .. import wire
from ..wire import Message
from .admission import Admission
from .dialer import Connection, Dialer
from .local import LocalPolicy
from .steps import request

# Steps that the server has not answered. Local ones are few, since they were decided by weights that grow old.
WINDOW, LOCAL_WINDOW = 4096, 256
WINDOW_BYTES = 32 * 2**20
_SEND_DECIDED = 0.02  # How often decided steps are fetched, when they are too few to wake the link.
_LOOK_AGAIN = 0.02


class Sent(NamedTuple):
    step: Step | None  # If it waits for the action.
    weight: int  # 0 for a request that takes no room in the window.
    counted: bool


class Track:
    """An episode that this connection's server knows of."""

    __slots__ = ("admission", "closed", "name", "record", "sent")

    def __init__(self, admission: Admission, name: str) -> None:
        self.admission: Admission | None = admission  # Until the server has answered it.
        self.record, self.name = admission.record, name
        self.sent: deque[Sent] = deque()
        self.closed = False  # Nothing more will be sent for it.


class Relay:
    """Used on the link's loop, except for the two callbacks of ``capabilities``. No step is ever sent twice."""

    def __init__(self, port: Port, dialer: Dialer, *, local: bool, follow: bool, episodes: int | None) -> None:
        self.port = port
        self.capabilities = Capabilities(
            "The link", overlapping=True, episodes=episodes, admit=self._admit, closed=self._closed
        )
        self.connection: Connection | None = None  # While episodes can start.
        self.failure: BaseException | None = None
        self.trouble = "it has not answered yet"
        self.stopped = asyncio.Event()  # The env has stopped, and all its steps are taken.
        self.steps = self.unreported = 0  # Those with a reward: all, and those lost since the last welcome.
        self._dialer = dialer
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count(1)
        self._multi_agent = port.schema.multi_agent
        self._events: deque[Admission | Record] = deque()  # Starts and closes, from any thread.
        self._backlog: deque[Admission | Record | Step] = deque()
        self._parked: dict[Record, Admission] = {}  # Starts that wait for a connection.
        self._tracks: dict[Record, Track] = {}
        self._by_name: dict[str, Track] = {}
        self._doomed: dict[Record, BaseException] = {}  # Admitted and then lost, but not yet open here.
        self._local_episodes: set[Record] = set()
        self.local = LocalPolicy(port, self._local_episodes, follow) if local else None
        self._window = WINDOW
        self._unanswered = self._weight = 0
        self._wake = Doorbell(self._loop, self.pump).ring
        self._timer: asyncio.TimerHandle | None = None

    @property
    def idle(self) -> bool:
        return not self._backlog and all(track.admission for track in self._by_name.values())

    def connected(self, connection: Connection) -> None:
        welcome = connection.welcome
        self.connection, self.unreported = connection, 0
        self.capabilities.lacks = {
            feature: partial(_unsupported, welcome["lacks"][feature.name.lower()])
            for feature in Feature
            if feature.name.lower() in welcome["lacks"]
        }
        self._window = WINDOW if welcome["realtime"] else LOCAL_WINDOW
        self._backlog.extend(self._parked.values())
        self._parked.clear()
        self.pump()

    def lost(self, reason: str) -> None:
        """Make the device safe, and count what the server may not have got."""
        self.connection, self.trouble = None, reason
        tracks = list(self._by_name.values())
        for table in (self._tracks, self._by_name, self._local_episodes):
            table.clear()
        self._unanswered = self._weight = 0
        error = LinkError(f"The link to the server at {self._dialer.name} is lost: {reason}.")
        self._abort([track.record for track in tracks if track.admission is None and not track.closed], error)
        for track in tracks:
            self._count_lost(sum(sent.counted for sent in track.sent))
            if track.admission is not None and not track.closed:
                self._park(track.admission)
        self.pump()

    def fail(self, error: BaseException) -> None:
        """No start will succeed from now on."""
        self.failure = error
        sent = [track.admission for track in self._by_name.values()]
        for item in [*self._parked.values(), *self._backlog, *sent]:
            if isinstance(item, Admission):
                item.settle(error)
        self._parked.clear()

    def pump(self) -> None:
        """Send what the window has room for, in the order of the driver's calls."""
        backlog, connection = self._backlog, self.connection
        self._send_backlog()
        # While the server is behind, steps stay in the env, which makes its driver wait. With no episode open no
        # more can come, and only a take tells whether the env has stopped.
        taking = not backlog or not self.port.stats().open
        if taking:
            # The events are read first, so each one follows all the steps that were queued before it.
            events = [self._events.popleft() for _ in range(len(self._events))]
            try:
                backlog.extend(self.port.take(0, bulk=True))
            except STOPS as stop:
                self.stopped.set()
                self.fail(stop)
            except Exception as error:  # From the snapshot, in a driver's thread, whose episode is aborted.
                self.port.notices.rationed("snapshot", "The server's policy gave no action.", error)
                self._events.extendleft(reversed(events))  # The steps that they follow are still unread.
                events = []
                self._wake()
            backlog.extend(events)
            self._send_backlog()
        if connection is not None:
            connection.flush()
        if self.local is not None and self.local.active:
            self.local.allow(0 if backlog else max(self._window - self._unanswered, 0))
            if self._local_episodes and self._timer is None:
                self._timer = self._loop.call_later(_SEND_DECIDED, self._tick)
        if taking and not self.stopped.is_set():
            self.port.notify(self._wake)

    def receive(self, message: Message) -> None:
        kind, track = message["type"], self._by_name.get(message.get("episode", ""))
        if kind == "policy" and self.local is not None:
            self.local.offer(message["policy"])
        if track is None:
            return
        if kind == "closed":
            self._close_here(track, _error(message), raised="error" in message)
        elif kind in ("ok", "action", "error"):
            self._replied(track, message)
        else:
            return
        if track.closed and not track.sent:
            del self._by_name[track.name], self._tracks[track.record]
            self._local_episodes.discard(track.record)
        if self._backlog:
            self._wake(on_loop=True)

    def keep_alive(self, within: float) -> None:
        """Renew the server's lease of each episode that the driver has renewed here in the last seconds."""
        now = self.port.clock.now()
        for track in list(self._tracks.values()):
            waits = track.record.pending or not track.record.began  # For an action, or for its slot here.
            if not (track.closed or track.sent) and (waits or now - track.record.touched <= within):
                self._send(track, {"type": "keep_alive", "episode": track.name})

    # From any thread

    def _admit(self, record: Record, timeout: float | None) -> Admission:
        return Admission(record, timeout, self.port.clock, self._post, self._give_up, self._dialer.link_timeout)

    def _give_up(self, patient: bool) -> LinkError | None:
        if self.connection is not None and patient:
            return None
        why = self.trouble if self.connection is None else "it is behind, perhaps with an update of the learner"
        return LinkError(
            f"The server at {self._dialer.name} did not start the episode in time: {why}. See that the trainer runs, "
            "or pass a longer timeout."
        )

    def _closed(self, record: Record) -> None:
        self._post(record)

    def _post(self, event: Admission | Record) -> None:
        self._events.append(event)
        self._wake()

    # Out

    def _tick(self) -> None:
        self._timer = None
        self.pump()

    def _send_backlog(self) -> None:
        backlog = self._backlog
        while backlog:
            item = backlog[0]
            if isinstance(item, Step):
                window = self._window if item.episode in self._local_episodes else WINDOW
                if self._unanswered >= window or self._weight >= WINDOW_BYTES:
                    return
            backlog.popleft()
            if isinstance(item, Step):
                self._send_step(item)
            elif isinstance(item, Admission):
                self._send_start(item)
            else:
                self._send_close(item)

    def _send_start(self, admission: Admission) -> None:
        record = admission.record
        if self.connection is None or self.failure is not None:
            self._park(admission)
            return
        # Numbered, since the server remembers the id of a start that was given up here, and may be tried again.
        own = record.episode_id if wire.is_name(record.episode_id) else ""
        track = Track(admission, f"{own[: wire.MAX_NAME - 20]}#{next(self._numbers)}")
        self._tracks[record] = self._by_name[track.name] = track
        if self.local is not None and self.local.active:
            self._local_episodes.add(record)
        options = {"training_enabled": record.training_enabled, "explore": record.explore}
        self._send(track, {"type": "start", "episode": track.name, "timeout": admission.time_left(), **options})

    def _park(self, admission: Admission) -> None:
        if self.failure is None:
            self._parked[admission.record] = admission
        else:
            admission.settle(self.failure)

    def _send_step(self, step: Step) -> None:
        record, track, local = step.episode, self._tracks.get(step.episode), self.local
        counted = any(not (turn.first or turn.padding) for turn in step.turns.values())
        if track is None or track.closed:
            self.steps += counted
            self._count_lost(counted)
            if step.needs_answer:  # Has the port forget it.
                self.port.abort([record], None, "because the server had closed it")
            return
        try:
            taken, awaited = step, step.needs_answer
            if awaited and local is not None and local.active and record in self._local_episodes:
                step = local.decide(step)
            elif awaited:
                self._local_episodes.discard(record)
            message = request(step, track.name, self._multi_agent)
            if local is not None and step.chooser == "policy":
                message["decision"] = local.pack(step)
            if awaited and step.actions is not None:
                self.port.answer([taken], [step.actions])
            self._send(track, message, step if awaited and step.actions is None else None, counted)
            track.closed = track.closed or step.last
        except Exception as error:
            if not isinstance(error, SafeExternalEnvError):
                error = InvalidStepError(f"The step cannot be sent to the server: {error}")
            self._count_lost(counted)
            self._send(track, {"type": "abort", "episode": track.name, "reason": str(error)})
            track.closed = True
            self._close_here(track, error, raised=True)
            self.port.notices.rationed("unsent", f"Episode {record.episode_id!r} is aborted. {error}")
        self.steps += counted

    def _send_close(self, record: Record) -> None:
        """Tell the server of a close that no last step has told: there was no action, or it never opened."""
        self._parked.pop(record, None)
        self._doomed.pop(record, None)
        track = self._tracks.get(record)
        if track is not None and not track.closed:
            ended = record.report is not None and record.report.outcome is Outcome.ENDED
            self._send(track, {"type": "end" if ended else "abort", "episode": track.name, "reason": record.reason})
            track.closed = True

    def _send(self, track: Track, message: Message, waiting: Step | None = None, counted: bool = False) -> None:
        connection = self.connection
        assert connection is not None
        data = connection.encoder.encode(message)
        if len(data) > wire.MAX_MESSAGE_BYTES:
            raise ValueError(f"it has more than {wire.MAX_MESSAGE_BYTES // 2**20} MiB. Make it smaller.")
        # A start may wait for a slot that only later steps will free.
        weight = 0 if message["type"] == "start" or track.admission else wire.weigh(message, len(data))
        track.sent.append(Sent(waiting, weight, counted))
        self._unanswered, self._weight = self._unanswered + (weight > 0), self._weight + weight
        connection.send_encoded(data)

    # In

    def _replied(self, track: Track, reply: Message) -> None:
        step, weight, _ = track.sent.popleft()
        self._unanswered, self._weight = self._unanswered - (weight > 0), self._weight - weight
        if reply.get("lost"):
            self.port.count_lost(1)
        error = _error(reply) if reply["type"] == "error" else None
        if track.admission is not None:
            admission, track.admission = track.admission, None
            track.closed = track.closed or error is not None
            admission.settle(error)
        elif error is not None:
            if track.record.report is not None and not isinstance(error, EpisodeClosedError):
                self.port.notices.rationed("refused", f"The server refused a step of a closed episode: {error}")
            self._close_here(track, error, raised=True)
        elif step is not None:
            with contextlib.suppress(InvalidStepError):  # The port has aborted the episode.
                self.port.answer([step], [reply["action"] if self._multi_agent else {SOLO: reply["action"]}])

    def _close_here(self, track: Track, error: BaseException, raised: bool) -> None:
        """Its remaining steps are sent all the same, so that the server counts them as lost."""
        self._local_episodes.discard(track.record)
        if track.record.began or not track.closed:  # Or else its start was given up, and it will never open.
            self._abort([track.record], error, raised)

    def _abort(self, records: list[Record], error: BaseException, raised: bool = False) -> None:
        self.port.abort(records, error, raised=raised)
        # One that the server admitted may still be waiting for its slot here. It must not be left open.
        for record in records:
            if record.report is None and record not in self._doomed:
                self._doomed[record] = error
                self._loop.call_later(_LOOK_AGAIN, self._abort_once_open, record)

    def _abort_once_open(self, record: Record) -> None:
        if record in self._doomed:
            self._abort([record], self._doomed.pop(record))

    def _count_lost(self, steps: int) -> None:
        if steps:
            self.unreported += steps
            self.port.count_lost(steps)


def _unsupported(text: str, problem: str) -> UnsupportedError:
    return UnsupportedError(f"On the server: {text}")


def _error(message: Message) -> SafeExternalEnvError:
    kind: Callable[[Any], SafeExternalEnvError] = getattr(errors, message.get("error", ""), EpisodeClosedError)
    if not (isinstance(kind, type) and issubclass(kind, SafeExternalEnvError)):
        kind = SafeExternalEnvError
    return kind(message.get("message"))
