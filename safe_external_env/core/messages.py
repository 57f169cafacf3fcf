"""The core's errors and warnings, so that their wording does not crowd its logic."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from typing import Callable

from ..errors import (
    ActionTimeoutError,
    DriverStoppedError,
    EnvClosedError,
    EpisodeClosedError,
    InvalidStepError,
    LinkLostError,
    TooManyEpisodesError,
    UnsupportedError,
)
from .episode_state import ByAgent, EpisodeState
from .notices import printable
from .reports import EpisodeReport, Outcome

_LONGEST_REASON = 300

# Starts that are refused


def limit_reached(
    limit: int, holders: Sequence[EpisodeState], total: int, waiting: int, now: float
) -> TooManyEpisodesError:
    lines = [f"Too many concurrent episodes: max_concurrent={limit}, and {total} hold a slot:"]
    for holder in holders:
        closing = f" (closed, but its {_callback(holder)} is still running)" if holder.ending else ""
        lines.append(f"  {holder.describe(now)}{closing}")
    if total > len(holders):
        lines.append(f"  and {total - len(holders)} more, which open_episodes() lists")
    if waiting:
        lines.append(f"{waiting} other starts are waiting for a slot.")
    lines.append(
        "End each episode, which `with self.episode()` does on every path; or raise max_concurrent; or set "
        "on_limit to 'wait' (with a longer timeout) or 'evict'; or shorten idle_timeout."
    )
    return TooManyEpisodesError("\n".join(lines))


def paused(reason: str) -> TooManyEpisodesError:
    error = TooManyEpisodesError(
        "The episode did not start: the rig is paused, and was not resumed in time. Call resume(), or run "
        f"`safe-external-env resume`; or pass a longer timeout. The reason for the pause: {printable(reason)}"
    )
    error.paused = True
    return error


def being_stopped(earlier: EpisodeState) -> TooManyEpisodesError:
    return TooManyEpisodesError(
        f"The episode did not start: episode {earlier.episode_id!r}, started at {earlier.started_at}, has closed, but "
        f"its `stop` or on_episode_closed is still running, on the same device. Pass a longer timeout."
    )


def already_started(episode: EpisodeState) -> InvalidStepError:
    text = f"is already started, at {episode.started_at}. Pass another id, or None for a fresh one."
    return _invalid(episode.episode_id, f"Episode {episode.episode_id!r} {text}")


# Other calls that are refused


def already_closed(episode_id: str, outcome: Outcome, reason: str, ago: float, link_lost: bool) -> EpisodeClosedError:
    error = (LinkLostError if link_lost else EpisodeClosedError)(
        f"Episode {episode_id!r} has already completed: it was {outcome} {ago:.1f} s ago, {reason.rstrip('.')}. "
        "Start a new episode, with a new id."
    )
    error.episode_id, error.outcome, error.reason = episode_id, outcome, reason
    return error


def not_found(episode_id: object) -> EpisodeClosedError:
    error = EpisodeClosedError(
        f"Episode {episode_id!r} not found: it was never started, or so many others have closed since it did "
        "that it is forgotten. Pass an id that start_episode() returned on this same env or client."
    )
    error.episode_id = episode_id
    return error


def already_waiting(episode_id: str) -> InvalidStepError:
    return _invalid(
        episode_id,
        f"Episode {episode_id!r} is already waiting for an action in another thread or task. An episode takes one "
        "step at a time; give each its own.",
    )


def nothing_to_replace(episode_id: str, given: ByAgent | None) -> InvalidStepError:
    last = "there is none" if given is None else f"it had only the agents {list(given)}"
    return _invalid(
        episode_id,
        f"log_applied replaces the last action of episode {episode_id!r}, but {last}. Call it after get_action, and "
        "before the next observation.",
    )


def misplaced_fallback() -> InvalidStepError:
    return InvalidStepError("A fallback replaces the last action, of every agent that had one. Send it so.")


def _invalid(episode_id: str, text: str) -> InvalidStepError:
    error = InvalidStepError(text)
    error.episode_id = episode_id
    return error


def no_action(bound: str, remedy: str) -> ActionTimeoutError:
    return ActionTimeoutError(
        f"No action came within {bound}, so the episode was aborted. The learner may be updating, or nothing "
        f"may be sampling. {remedy}, or use realtime=True."
    )


def too_many_fallbacks(steps: int) -> ActionTimeoutError:
    return ActionTimeoutError(
        f"No action came in {steps:,} steps, and no more of them can be kept for the sampler, so the episode was "
        "aborted. See that something samples, or use realtime=True."
    )


# An env that has stopped


def forked() -> UnsupportedError:
    return UnsupportedError(
        "This env belongs to the parent process: a forked child has a copy, which no sampler serves. Build an env "
        "in the child, call the parent's from a thread, or reach it with PolicyServer and PolicyClient."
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


# Lines for the log


def brief(error: BaseException) -> str:
    """An error's type and message, short enough for the reason of an abort."""
    text = traceback.format_exception_only(type(error), error)[-1].strip()
    return text if len(text) <= _LONGEST_REASON else text[:_LONGEST_REASON] + "..."


def aborted(episode: EpisodeState, report: EpisodeReport) -> str:
    of_rig = "" if episode.rig is None else f" of rig {episode.rig!r}"
    reason = printable(episode.reason).rstrip(".")
    return f"Episode {episode.episode_id!r}{of_rig} was aborted after {report.steps} steps, {reason}."


def leaked(episode: EpisodeState, report: EpisodeReport) -> str:
    remedy = (
        "If the driver is only slow, raise idle_timeout or call keep_alive()."
        if report.outcome is Outcome.REAPED
        else "If it was still in use, raise max_concurrent."
    )
    return (
        f"Episode {episode.episode_id!r} was {report.outcome} {episode.reason}. Thread {episode.thread!r} started it "
        f"at {episode.started_at}, and it took {report.steps} steps. If the driver forgot end_episode(), "
        f"use `with self.episode()` there. {remedy}"
    )


def late_reward(episode_id: str) -> str:
    return (
        f"Episode {episode_id!r} logged a reward for an agent that finished in an earlier step, so it is not "
        "trained on. Log an agent's last reward with its done flag, or flag it later."
    )


def too_many_aborts(count: int, last: EpisodeState, report: EpisodeReport) -> str:
    return f"max_aborts={count} episodes in a row went wrong; the last was {report.outcome} {last.reason}"


def paused_itself(reason: str) -> str:
    return (
        f"The env has paused itself: {printable(reason).rstrip('.')}. Mend the cause, and then call resume(), or run "
        "`safe-external-env resume`."
    )


def _callback(episode: EpisodeState) -> str:
    return "stop" if episode.in_stop else "on_episode_closed"


def stuck_hook(episode: EpisodeState, seconds: float, where: str) -> str:
    return (
        f"{_callback(episode)} is still running for episode {episode.episode_id!r}, {seconds:.0f} s after it closed, "
        f"{where}. The episode holds its slot until the hook returns, and the device may not be safe. Give "
        "whatever the hook waits for a timeout."
    )


def blocked_loop(episode: EpisodeState, seconds: float) -> str:
    return (
        f"The async {_callback(episode)} of episode {episode.episode_id!r} has waited {seconds:g} s for the loop of "
        f"thread {episode.thread!r}, so the device is not safe yet. Find what blocks that loop; a plain `def` hook "
        "needs none."
    )
