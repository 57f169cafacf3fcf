"""Ends ``Algorithm.train()`` early, for a signal or a rollback, but never in the middle of an update.

One iteration may wait for steps for ever. And a save that is made halfway through an update, or through an addition to
the replay buffer, could not be resumed from.
"""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, Callable

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]


class _Interrupted(Exception):
    pass


class Interruptions:
    """It wraps methods of this one algorithm and of its runners' groups, and of no class.

    Attributes:
        signal: The first that came.
        abandoned: Ctrl-C came after that, and was raised wherever the program stood.
        rollback_wanted: Any thread may set it.
    """

    def __init__(self, algorithm: Any, runner_groups: list[Any]) -> None:
        self.signal: signal.Signals | None = None
        self.abandoned = False
        self.rollback_wanted = False
        self._algorithm = algorithm
        self._in_iteration = False
        self._waits_for_runners = False  # The main thread does.
        # Each of RLlib's loops that wait for steps calls one of these, and never from within an update.
        algorithm.training_step = self._checked(algorithm.training_step)
        for group in runner_groups:
            # These follow an update. They call Ray, which the signal may have ended meanwhile.
            group.sync_weights = self._checked(group.sync_weights)
            group.sync_env_runner_states = self._checked(group.sync_env_runner_states)
            if group.num_remote_workers():
                group.foreach_env_runner = self._checked(self._breakable(group.foreach_env_runner))
            else:
                group.local_env_runner.sample = self._checked(group.local_env_runner.sample)

    def train(self) -> dict[str, Any] | None:
        """One iteration's result, or None if it was ended early."""
        self._in_iteration = True
        try:
            return dict(self._algorithm.train())
        except _Interrupted:
            return None
        except (Exception, KeyboardInterrupt):  # After a signal, a closed env raises too.
            if self.signal is None or self.abandoned:
                raise
            return None
        finally:
            self._in_iteration = False

    @contextlib.contextmanager
    def handling_signals(self, on_first: Callable[[], None]) -> Iterator[None]:
        """Holds a signal back within the block. ``on_first`` runs in its handler, and must not wait."""

        def handle(number: int, frame: object) -> None:
            if self.signal is None:
                self.signal = signal.Signals(number)
                on_first()
                if self._waits_for_runners:  # They may never answer: a signal to the process group ends Ray too.
                    raise KeyboardInterrupt
            elif number == signal.SIGINT:  # `timeout` and a closing terminal send the other signals twice.
                self.abandoned = True
                raise KeyboardInterrupt

        with contextlib.ExitStack() as handlers:
            for number in _SIGNALS if _on_main_thread() else ():
                if signal.getsignal(number) not in (signal.SIG_IGN, None):  # As under nohup.
                    handlers.callback(signal.signal, number, signal.signal(number, handle))
            yield

    def _checked(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def checked(*args: Any, **kwargs: Any) -> Any:
            if self._in_iteration and (self.signal or self.rollback_wanted):
                raise _Interrupted
            return function(*args, **kwargs)

        return checked

    def _breakable(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def breakable(*args: Any, **kwargs: Any) -> Any:
            if not (self._in_iteration and _on_main_thread()):
                return function(*args, **kwargs)
            try:
                self._waits_for_runners = True
                return function(*args, **kwargs)
            except KeyboardInterrupt:  # It is what ends a wait of Ray's. Further up, it would pass for a Ctrl-C.
                if self.signal is None or self.abandoned:
                    raise
                raise _Interrupted from None
            finally:
                self._waits_for_runners = False

        return breakable


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
