"""A random program gives the same steps, rewards and outcomes in one process, over a connection and in a recording.

For a longer search, set AGREEMENT_SEEDS to the number of programs of each kind.
"""

import os
import tempfile
from pathlib import Path

import pytest

from safe_external_env import load_recording
from safe_external_env.core.turns import REPEATED, SOLO
from testkit.policies import needs

from .programs import ProgramWriter, shortened
from .running import ROUND_TRIP, WEIGHTS_VERSION, Run, drivers_id

SEEDS = int(os.environ.get("AGREEMENT_SEEDS", "12"))
LENGTH = 80


def steps_taken(run):
    """All that the sampler was told, as plain data."""

    def turn_told(turn):
        return {**turn._asdict(), "observation": turn.observation.tolist()}

    def step_told(episode_id, step):
        actions = step.actions or run.answers.get((episode_id, step.number), {})
        return {
            "number": step.number,
            "last": step.last,
            "turns": {agent: turn_told(turn) for agent, turn in step.turns.items()},
            "actions": {agent: actions[agent] for agent, turn in step.turns.items() if not turn.done},
            "chosen_by": step.chooser or "policy",
            "applied": dict(step.applied or {}),
            "late": step.late,
            "options": (step.episode.training_enabled, step.episode.explore),
        }

    return {name: [step_told(name, step) for step in steps] for name, steps in run.steps.items()}


def outcomes(reports):
    return {name: (report.outcome, report.steps) for name, report in reports.items() if ROUND_TRIP not in name}


def drivers_info(info):
    """Without the keys by which the library marks a fallback, an applied action or a repeated observation."""
    return {key: value for key, value in info.items() if key in "xy"}


def agents_trained_on(steps, steps_driven):
    """What a recording must hold, worked out from ``steps_taken``.

    Step ``steps_driven`` is one whose action never reached the driver. What was logged while it was awaited counts for
    the action before.
    """
    agents, latest = {}, {}
    for step in steps:
        for agent_id, action in step["applied"].items():
            row = latest[agent_id]
            if step["late"]:
                row.update(chosen_by="fallback", weights_version=None)
            elif action != row["action"]:
                row["chosen_by"] = "driver"
            row["action"] = action
        for agent_id, turn in step["turns"].items():
            agent = agents.setdefault(agent_id, {"observations": [], "rows": [], "info": drivers_info(turn["info"])})
            if REPEATED not in turn["info"]:
                agent["observations"].append(turn["observation"])
            if agent_id in latest:
                latest[agent_id]["reward"] += turn["reward"]
                latest[agent_id]["info"].update(drivers_info(turn["info"]))
            agent["terminated"] = turn["terminated"]
            if not turn["done"] and step["number"] < steps_driven:
                version = WEIGHTS_VERSION if step["chosen_by"] == "policy" else None
                row = {"number": step["number"], "action": step["actions"][agent_id], "reward": 0.0, "info": {}}
                latest[agent_id] = {**row, "chosen_by": step["chosen_by"], "weights_version": version}
                agent["rows"].append(latest[agent_id])
    return {agent_id: agent for agent_id, agent in agents.items() if agent["rows"]}


def agent_recorded(steps):
    columns = {
        "number": steps.step_numbers.tolist(),
        "action": steps.actions.tolist(),
        "reward": steps.rewards.tolist(),
        "info": map(drivers_info, steps.infos),
        "chosen_by": steps.chosen_by.tolist(),
        "weights_version": steps.weights_versions,
    }
    return {
        "observations": steps.observations.tolist(),
        "rows": [dict(zip(columns, row)) for row in zip(*columns.values())],
        "info": drivers_info(steps.initial_info),
        "terminated": steps.terminated,
    }


def recorded(folder):
    episodes = {}
    for episode in load_recording(folder):
        agents = {SOLO: episode} if episode.agents is None else episode.agents
        if ROUND_TRIP not in episode.id:
            episodes[drivers_id(episode.id)] = {
                "outcome": (episode.outcome, len(episode), episode.missing_steps),
                "terminated": episode.terminated,
                "agents": {agent_id: agent_recorded(steps) for agent_id, steps in agents.items() if len(steps)},
            }
    return episodes


def to_be_recorded(program, run):
    steps, terminated = steps_taken(run), {}
    for place, call in enumerate(program):
        if call.name == "end_episode" and run.results[place] is None:
            terminated[call.episode] = not call.keywords["truncated"]
    return {
        name: {
            "outcome": (outcome, count, 0),
            "terminated": terminated.get(name, False),
            "agents": agents_trained_on(steps.get(name, []), count),
        }
        for name, (outcome, count) in outcomes(run.drivers_reports).items()
    }


def differences(found, expected, path=""):
    if isinstance(found, list) and isinstance(expected, list):
        found, expected = dict(enumerate(found)), dict(enumerate(expected))
    if isinstance(found, dict) and isinstance(expected, dict):
        for key in {**expected, **found}:
            yield from differences(found.get(key, "nothing"), expected.get(key, "nothing"), f"{path}/{key}")
    elif found != expected:
        yield f"{path}: {found!r}, where {expected!r} was expected"


def disagreements(program, several_agents, mode):
    """With what a sampler in the driver's own process is told."""
    with tempfile.TemporaryDirectory() as name:
        own, rigs, servers = (Path(name, folder) for folder in ("own", "rig", "server"))
        far = Run().over_a_connection(program, several_agents, mode, rigs, servers)
        near = Run(far.policy).in_one_process(program, several_agents, own)
        recording = to_be_recorded(program, near)
        pairs = {
            "one process's recording": (recorded(own), recording),
            "the rig's results": (far.results, near.results),
            "the rig's outcomes": (outcomes(far.drivers_reports), outcomes(near.drivers_reports)),
            "the rig's recording": (recorded(rigs), recording),
            "the server's outcomes": (outcomes(far.trainers_reports), outcomes(near.trainers_reports)),
            "the server's steps": (steps_taken(far), steps_taken(near)),
            "the server's recording": (recorded(servers), recording),
        }
    return [line for name, pair in pairs.items() for line in differences(*pair, name)]


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize(
    ("several_agents", "mode"),
    [(False, "remote"), (True, "remote"), pytest.param(False, "local", marks=needs("onnxruntime"))],
    ids=["one agent, remote", "several agents, remote", "one agent, local"],
)
def test_one_process_a_connection_and_their_recordings_agree(several_agents, mode, seed):
    program = ProgramWriter(seed, several_agents=several_agents, slow_policy=mode == "remote").write(LENGTH)
    if disagreements(program, several_agents, mode):
        program = shortened(program, lambda shorter: disagreements(shorter, several_agents, mode))
        pytest.fail("\n".join([*map(repr, program), "", *disagreements(program, several_agents, mode)]), pytrace=False)
