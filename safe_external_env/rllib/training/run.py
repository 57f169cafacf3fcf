"""The loop of ``train``, from the build of the algorithm to its last save."""

from __future__ import annotations

import contextlib
import logging
import math
import queue
import signal
import threading
import time
from typing import Any, Callable, NamedTuple

import torch
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, EPISODE_RETURN_MEAN

from ...core.threads import start_thread
from ...saves.folder import Folder
from ..exit.job_exit import outliving_ray
from ..warm_start import warm_start
from . import configs
from .drivers import Drivers
from .interruptions import Interruptions
from .progress import Progress, say
from .saver import Saver
from .state import steps_of
from .tensorboard import TensorBoard

_LOOK_EVERY = 0.25
_STOP_PATIENCE = 5.0  # How long the last save waits for the hooks.
_CHART_EVERY = 5.0  # SAC has a result each second, which would come to 400 MB a night.

logger = logging.getLogger("safe_external_env")


class Plan(NamedTuple):
    """The arguments of ``train``, checked."""

    steps: int | None = None
    demonstrations: Any = None
    save_every: float | None = 300.0
    keep: int = 5
    address: str | None = None  # Of the server, if there is one.
    rigs_of: Callable[[Any], list[str]] | None = None  # Given the server, the rigs that are connected.


def run(config: Any, given_config: Any, folder: Folder, plan: Plan) -> dict[str, Any]:
    """``config`` is ``given_config`` as ``configs`` has changed it. The caller holds the folder."""
    say("Starting Ray and the env, which may take a minute.")
    algorithm = configs.build(config, given_config)
    return _Run(algorithm, given_config, folder, plan).to_the_end()


class _Run:
    def __init__(self, algorithm: Any, given_config: Any, folder: Folder, plan: Plan) -> None:
        self._algorithm, self._given_config, self._folder, self._plan = algorithm, given_config, folder, plan
        self._stop_reasons: queue.SimpleQueue[str] = queue.SimpleQueue()  # A signal's handler may use this kind.
        self._stopped = threading.Event()

    def to_the_end(self) -> dict[str, Any]:
        with contextlib.ExitStack() as stack:
            stack.callback(self._algorithm.stop)
            self._prepare(stack)
            with self._interruptions.handling_signals(self._on_signal), outliving_ray():
                start_thread(self._stop_when_asked, "stop")
                start_thread(self._watch, "progress")
                try:
                    self._iterate()
                finally:
                    self._stop_drivers()
                    if not self._interruptions.abandoned and self._saver.has_news():
                        self._save()
        if self._interruptions.signal:
            # Now it has its usual effect. To return instead would run the script's next line, which may move the rig.
            signal.raise_signal(self._interruptions.signal)
        return self._saver.result

    def _prepare(self, stack: contextlib.ExitStack) -> None:
        """No driver has started yet, so a signal may have its usual effect at once."""
        algorithm, plan = self._algorithm, self._plan
        self._drivers = Drivers(algorithm)
        if self._drivers.realtime:  # PyTorch would take every core, and leave none to the control loop.
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        self._interruptions = Interruptions(algorithm, self._drivers.groups)
        self._saver = saver = Saver(algorithm, self._given_config, self._folder, plan.keep)
        resumed = saver.resume()
        saver.try_export()
        self._charts = stack.enter_context(contextlib.closing(TensorBoard(self._folder.path)))
        rigs_of = plan.rigs_of
        rigs = (lambda: rigs_of(algorithm.env_runner.env.envs[0])) if rigs_of else None
        progress = Progress(steps_of(algorithm), plan.steps, plan.address, rigs)
        self._progress = stack.enter_context(contextlib.closing(progress))
        if resumed:
            progress.last_save = resumed.name
            say(f"Resumed from save {resumed.name} of {self._folder.path}, at {progress.steps:,} steps.")
        else:
            say(f"Training in {self._folder.path}.")
        if saver.newest is None and plan.demonstrations is not None:
            report = warm_start(algorithm, plan.demonstrations)
            say(f"Warm start from {report.steps:,} steps in {report.episodes:,} episodes.")
            self._save()
        elif saver.has_news():  # After a rollback. Recorded steps from here on must lead to a save with these weights.
            self._save()

    def _iterate(self) -> None:
        plan, interruptions = self._plan, self._interruptions
        saved_at, charted_at = time.monotonic(), -math.inf
        while interruptions.signal is None and not self._is_done():
            result = interruptions.train()
            steps = self._progress.steps = steps_of(self._algorithm)
            if result is not None:
                self._saver.result = result
                mean = result.get(ENV_RUNNER_RESULTS, {}).get(EPISODE_RETURN_MEAN, math.nan)
                if math.isfinite(mean):
                    self._progress.mean_return = mean
                if time.monotonic() >= charted_at + _CHART_EVERY or self._is_done():
                    charted_at = time.monotonic()
                    self._charts.log(result, steps)
            if interruptions.signal or self._is_done():
                return  # The drivers stop before the last save.
            self._saver.keep_versions_reserved()
            interruptions.rollback_wanted = False
            if self._saver.rollback_is_wanted():
                say(f"Rolled back to save {self._saver.roll_back().name}.")
            elif time.monotonic() < saved_at + (plan.save_every or math.inf) or not self._saver.has_news():
                continue
            self._save()
            saved_at = time.monotonic()  # From its end, or slow saves would leave no time to train.

    def _is_done(self) -> bool:
        return self._plan.steps is not None and steps_of(self._algorithm) >= self._plan.steps

    def _save(self) -> None:
        if save := self._saver.save():
            self._progress.last_save = save.name
            score = "no score" if save.score is None else f"score {save.score:.6g}"
            say(f"Saved {save.name} at {save.steps:,} steps, with {score}.")

    def _on_signal(self) -> None:
        assert self._interruptions.signal is not None
        self._stop_reasons.put(f"The trainer got {self._interruptions.signal.name}.")

    def _stop_drivers(self) -> None:
        self._stop_reasons.put("The training has ended.")
        if self._interruptions.signal and not self._interruptions.abandoned:
            say("Stopping, and then saving. A second Ctrl-C skips that save.")
        self._stopped.wait(_STOP_PATIENCE)  # If Ray has died, the other thread may never come back from it.

    def _stop_when_asked(self) -> None:
        """On a thread that does nothing else. The main one may be in a long update, and any output may block."""
        reason = self._stop_reasons.get()
        with contextlib.suppress(Exception):  # Ray has gone, and then its envs close by themselves.
            self._drivers.stop(reason, _STOP_PATIENCE)
        self._stopped.set()

    def _watch(self) -> None:
        """On a thread of its own, since the main one may wait for steps."""
        while not self._stopped.wait(_LOOK_EVERY):
            try:
                self._progress.refresh()
                if not self._interruptions.rollback_wanted and self._saver.rollback_is_wanted():
                    self._interruptions.rollback_wanted = True
                    self._drivers.end_samples()
            except Exception:  # The main thread meets a damaged index by itself.
                logger.debug("Cannot show the progress, or look for a rollback.", exc_info=True)
