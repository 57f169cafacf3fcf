"""The context manager over ``start_episode`` and ``end_episode``."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from types import TracebackType
from typing import Any, Callable

from .core.records import Record
from .process.driver import Driver


class Episode:
    """One episode, which is closed when its ``with`` block is left by any route.

    Made by ``SafeExternalEnv.episode()``. Each method calls the env's method of the same purpose, so a
    subclass's overrides apply.
    """

    def __init__(self, driver: Driver, episode_id: str | None, training_enabled: bool, timeout: float | None):
        self._driver = driver
        self._env = driver.env
        self._arguments = (episode_id, training_enabled, timeout)
        self._record: Record | None = None
        self._id: str | None = None

    @property
    def id(self) -> str:
        if self._id is None:
            raise TypeError("An episode starts in its `with` block: write `with env.episode() as episode:`.")
        return self._id

    def get_action(self, observation: Any) -> Any:
        return self._env.get_action(self.id, observation)

    def log_action(self, observation: Any, action: Any) -> None:
        self._env.log_action(self.id, observation, action)

    def log_returns(self, reward: Any, info: Any = None, *done: Any, **flags: Any) -> None:
        """A multi-agent env also takes the done, terminated and truncated dicts of its ``log_returns``."""
        optional = (info, *done) if done or info is not None else ()
        self._env.log_returns(self.id, reward, *optional, **flags)

    def end(self, observation: Any, *, truncated: bool = False) -> None:
        with self._option(self._env.end_episode, "truncated", truncated, False) as option:
            self._env.end_episode(self.id, observation, **option)

    def keep_alive(self) -> None:
        """Renew the lease without a step, as during a long homing move."""
        self._driver.lifecycle.keep_alive(self._record.episode_id if self._record else self.id)

    def __enter__(self) -> Episode:
        if self._record is not None:
            raise TypeError("An Episode serves one `with` block. Call env.episode() again for the next.")
        episode_id, training_enabled, timeout = self._arguments
        channel = self._driver.side_channel
        # The record is learnt before it opens, so that no exception can come between the two.
        outer, channel.records = getattr(channel, "records", None), []
        records = channel.records
        try:
            with self._option(self._env.start_episode, "timeout", timeout, None) as option:
                started = self._env.start_episode(episode_id, training_enabled, **option)
            if not records:
                raise TypeError(f"{type(self._env).__name__}.start_episode must call super().start_episode.")
            self._record = next((r for r in records if r.episode_id == started), records[-1])
            self._id = self._record.episode_id if started is None else started
            return self
        except BaseException as error:
            for record in records:
                self._driver.lifecycle.leave(record, error)
            raise
        finally:
            channel.records = outer

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        record, lifecycle = self._record, self._driver.lifecycle
        assert record is not None
        if lifecycle.leave(record, error) and error is None:
            lifecycle.notices.once(
                "no end",
                f"The `with` block at {record.started_at} was left without episode.end(), so the episode "
                "counts as aborted and is truncated. An agent that never sees a terminal step learns the "
                "wrong thing: call episode.end(observation), with truncated=True for a time limit.",
            )

    def __repr__(self) -> str:
        record = self._record
        state = "not started" if record is None else record.report.outcome if record.report else "open"
        return f"<Episode {self._id!r} {state}>"

    @contextlib.contextmanager
    def _option(self, method: Callable[..., Any], name: str, value: Any, default: Any) -> Iterator[dict[str, Any]]:
        """The keyword for ``method``. An override written for upstream lacks it, so it goes around."""
        if value is default:
            yield {}
        elif _accepts(method, name):
            yield {name: value}
        else:
            setattr(self._driver.side_channel, name, value)
            try:
                yield {}
            finally:
                vars(self._driver.side_channel).pop(name, None)


def _accepts(method: Callable[..., Any], name: str) -> bool:
    code = getattr(inspect.unwrap(method), "__code__", None)
    return code is not None and name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
