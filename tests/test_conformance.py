"""What each user of the port makes of the driver's calls, row by row."""

import pytest

from .support import conformance, samplers
from .support.conformance import conforms

MODES = ["truncate_episodes", "complete_episodes"]


def cases(names, scripts):
    return [pytest.param(name, script, id=f"{name}-{script.name}") for name in names for script in scripts]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("sampler", "script"),
    cases(samplers.ALL, conformance.SERIAL) + cases(samplers.CONCURRENT, conformance.CONCURRENT + conformance.GAMES),
)
def test_the_batch_holds_what_the_driver_did(sampler, script, mode):
    conforms(sampler, script, mode)


@samplers.needs_runner  # The old API stack fails on a fragment that is shorter than one round of turns.
@pytest.mark.parametrize("fragment", [1, 2])
@pytest.mark.parametrize("script", conformance.GAMES, ids=lambda script: script.name)
def test_a_fragment_may_be_shorter_than_a_round_of_turns(script, fragment):
    conforms("runner", script, fragment=fragment)
