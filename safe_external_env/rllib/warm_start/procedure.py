"""The order of a warm start: all that can fail works on copies, and only then is the algorithm changed."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable
from typing import Any

import torch

from ...recording import RecordedEpisode, load_recording
from . import conversion
from .imitation import Imitation
from .report import ImitationFit, WarmStartReport
from .selection import Trajectory, trajectories_of
from .trainee import Trainee

logger = logging.getLogger("safe_external_env")


def run(algorithm: Any, episodes: Any, imitate: bool) -> WarmStartReport:
    with torch.random.fork_rng(devices=[]):  # Building and fitting a module must not use up a seeded run's numbers.
        trainee = Trainee(algorithm)
        imitate = imitate and trainee.has_policy_network
        if not (imitate or trainee.filters or trainee.buffer is not None):
            raise ValueError(
                f"{trainee.name} has neither a replay buffer nor a MeanStdFilter, so with imitate=False a recording "
                "can teach it nothing. Leave imitate=True."
            )
        by_episode = [trajectories_of(episode, trainee) for episode in _read(episodes)]
        trajectories = [trajectory for own in by_episode for trajectory in own]
        steps = sum(len(trajectory.rewards) for trajectory in trajectories)
        used = sum(1 for own in by_episode if own)
        if not steps:
            raise ValueError(
                f"None of the {len(by_episode)} episodes has a step to learn from. Those with training_enabled=False "
                "or with missing steps are left out, and so are the agents of modules that are not trained."
            )
        if used < len(by_episode):
            logger.warning(
                "warm_start leaves out %d of %d episodes, which have training_enabled=False, missing steps or no step.",
                len(by_episode) - used,
                len(by_episode),
            )
        trainee.check_room_for(steps)
        conversion.teach_filters(trajectories, trainee)
        converted = [conversion.as_sampled(trajectory, trainee) for trajectory in trajectories]
        fits = _imitate(trainee, trajectories, converted) if imitate else {}

    buffered = 0
    if trainee.buffer is not None:
        trainee.fill_buffer(converted)
        buffered = steps
    trainee.publish(list(fits))
    return WarmStartReport(used, len(by_episode) - used, steps, buffered, fits)


def _read(episodes: Any) -> Iterable[RecordedEpisode]:
    if isinstance(episodes, (str, os.PathLike)):
        episodes = load_recording(episodes)
    elif isinstance(episodes, RecordedEpisode):
        episodes = [episodes]
    elif not isinstance(episodes, Iterable):
        raise TypeError(f"warm_start needs a recording's path, a Recording or its episodes, but got {episodes!r}.")
    for episode in episodes:
        if not isinstance(episode, RecordedEpisode):
            raise TypeError(
                f"warm_start needs RecordedEpisodes, but got a {type(episode).__name__} among them. To join "
                "recordings, pass [*load_recording(one), *load_recording(other)]."
            )
        yield episode


def _imitate(trainee: Trainee, trajectories: list[Trajectory], converted: list[Any]) -> dict[str, ImitationFit]:
    torch.default_generator.manual_seed(trainee.config.seed or 0)
    fits = {}
    for module_id in sorted({trajectory.module_id for trajectory in trajectories}):
        examples = [
            conversion.as_examples(trajectory, episode, trainee)
            for trajectory, episode in zip(trajectories, converted)
            if trajectory.module_id == module_id
        ]
        fits[module_id] = Imitation(trainee, module_id, examples).fit()
    return fits
