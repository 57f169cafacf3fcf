"""The lifecycle's longer messages."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from typing import Callable

from ..errors import ActionTimeoutError, DriverStoppedError, EnvClosedError, UnsupportedError
from .records import Record
from .reports import Outcome


def limit_reached(limit: int, holders: Sequence[Record], total: int, waiting: int, now: float) -> str:
    lines = [f"Too many concurrent episodes: max_concurrent={limit}, and {total} hold a slot:"]
    for holder in holders:
        closing = " (closed, but its on_episode_closed is still running)" if holder.report else ""
        lines.append(f"  {holder.describe(now)}{closing}")
    if total > len(holders):
        lines.append(f"  and {total - len(holders)} more, which open_episodes() lists")
    if waiting:
        lines.append(f"{waiting} other starts are waiting for a slot.")
    lines.append(
        "End each episode, which `with self.episode()` does on every path; or raise max_concurrent; or set "
        "on_limit to 'wait' (with a longer timeout) or 'evict'; or shorten idle_timeout."
    )
    return "\n".join(lines)


def already_closed(episode_id: str, outcome: Outcome, reason: str, ago: float) -> str:
    return (
        f"Episode {episode_id!r} has already completed: it was {outcome} {ago:.1f} s ago, {reason}. "
        "Start a new episode, with a new id."
    )


def not_found(episode_id: object) -> str:
    return (
        f"Episode {episode_id!r} not found: it was never started, or so many others have closed since it did "
        "that it is forgotten. Pass an id that start_episode() returned."
    )


def no_action(bound: str, remedy: str) -> ActionTimeoutError:
    return ActionTimeoutError(
        f"No action came within {bound}, so the episode was aborted. The learner may be updating, or nothing "
        f"may be sampling. {remedy}, or use realtime=True with ExternalEnvRunner."
    )


def stuck_hook(record: Record, seconds: float, line: str) -> str:
    return (
        f"on_episode_closed is still running for episode {record.episode_id!r}, {seconds:.0f} s after it closed, "
        f"{line}. The episode holds its slot until the hook returns, and the device may not be safe. Give "
        "whatever the hook waits for a timeout."
    )


def forked() -> UnsupportedError:
    return UnsupportedError(
        "This env belongs to the parent process: a forked child has a copy, which no sampler serves. Build an env "
        "in the child, call the parent's from a thread, or reach it with PolicyServer and PolicyClient."
    )


def taken_away(record: Record, outcome: Outcome) -> str:
    remedy = (
        "If the driver is only slow, raise idle_timeout or call keep_alive()."
        if outcome is Outcome.REAPED
        else "If it was still in use, raise max_concurrent."
    )
    return (
        f"Episode {record.episode_id!r} was {outcome} {record.reason}. Thread {record.thread!r} started it "
        f"at {record.started_at}, and it took {record.steps} steps. If the driver forgot end_episode(), "
        f"use `with self.episode()` there. {remedy}"
    )


def env_closed() -> EnvClosedError:
    return EnvClosedError("The env is closed, and takes no more calls. Let run() unwind, or build a new env.")


def driver_stopped(cause: BaseException | None) -> Callable[[], DriverStoppedError]:
    """A maker of errors, since each thread that raises one needs its own."""
    if cause is None:
        text = (
            "Serving thread has stopped: run() returned. Keep run() going for as long as the env is sampled; "
            "if other threads drive the episodes, let it wait."
        )
    else:
        # Pickling drops ``__cause__``, so the user's traceback has to travel in the text.
        trace = "".join(traceback.format_exception(type(cause), cause, cause.__traceback__))
        text = f"Serving thread has stopped: run() raised {type(cause).__name__}.\n{trace.rstrip()}"

    def make() -> DriverStoppedError:
        error = DriverStoppedError(text)
        error.__cause__ = cause
        return error

    return make


def brief(error: BaseException) -> str:
    text = traceback.format_exception_only(type(error), error)[-1].strip()
    return text if len(text) <= 300 else text[:300] + "..."
