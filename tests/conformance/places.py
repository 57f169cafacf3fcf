"""The places where a driver can run, and the promises that some of them cannot keep.

A test is the driver. The sampler, and the server if there is one, run on threads of their own::

    @everywhere(FALLBACKS)  # All places but those that CANNOT lists for fallbacks.
    def test_something(place):
        with place.open(max_concurrent=1) as site, site.driver.episode() as episode:
            episode.get_action(obs(0), timeout=1, fallback=0)
"""

import contextlib
import inspect
import threading
from functools import partial
from typing import Callable, NamedTuple, Optional

import pytest

from safe_external_env import (
    MultiAgentPolicyServer,
    PolicyClient,
    PolicyServer,
    SafeExternalEnv,
    SafeExternalMultiAgentEnv,
    connect,
)
from testkit import samplers
from testkit.clock import Call
from testkit.envs import ACTIONS, OBSERVATIONS, eventually
from testkit.policies import needs

from . import trainers

PATIENCE = 30
FILLER = [-1, 0, 0]
LINK_TIMEOUT = 60  # A busy machine must not look like a broken link.


class Place(NamedTuple):
    """``trainer(env)`` makes what samples the env. If ``link`` is set, that env is a server, reached in ``mode``."""

    name: str
    trainer: Callable
    marks: tuple = ()
    link: Optional[str] = None
    mode: Optional[str] = None

    def open(self, **options):
        """A context manager that gives a running ``Site``, which describes the options."""
        return Site(self, **options)

    def behind(self, other):
        """This link, with the trainer of the ``other`` place on its server."""
        return self._replace(name=f"{self.name}-{other.name}", trainer=other.trainer, marks=self.marks + other.marks)


def rllib(name, sampler, *marks, **options):
    return Place(name, partial(trainers.Rllib, sampler=sampler, **options), marks)


def _link(link, mode):
    marks = (needs("onnxruntime"),) if mode == "local" else ()
    return Place(f"{link}-{mode}", partial(trainers.Port, snapshot=mode == "local"), marks, link, mode)


PLAY = Place("play", trainers.Play)
FACE = Place("face", trainers.Gymnasium)
BASE_ENV = rllib("base_env", "base_env", samplers.needs_ray)
RUNNER = rllib("runner", "runner", samplers.needs_runner)
SNAPSHOT = rllib("snapshot", "runner", samplers.needs_runner, needs("onnxruntime", "onnxscript"), snapshot=True)
CONNECT_REMOTE, CONNECT_LOCAL = _link("connect", "remote"), _link("connect", "local")
CLIENT_REMOTE, CLIENT_LOCAL = _link("client", "remote"), _link("client", "local")

RUNNERS = [RUNNER, SNAPSHOT]
WITH_RAY = [BASE_ENV, *RUNNERS]
LINKS = [CONNECT_REMOTE, CONNECT_LOCAL, CLIENT_REMOTE, CLIENT_LOCAL]
PLACES = [PLAY, FACE, *WITH_RAY, *LINKS]
TRAINING = PLACES[1:]  # Those that keep rows.
CONNECTS = [CONNECT_REMOTE, CONNECT_LOCAL]

SEVERAL_AGENTS = "several agents"
CONCURRENT_EPISODES = "episodes that step side by side"
UNTRAINED_EPISODES = "training_enabled=False"
BEST_ACTIONS = "explore=False"
LOGGED_ACTIONS = "log_action"
FALLBACKS = "fallbacks"
REALTIME = "realtime=True"


class Refusal(NamedTuple):
    reason: str
    words: str  # Of the UnsupportedError that is raised instead.


#: What a place cannot do, by its name. A link can do what the sampler on its server can. test_places.py checks it.
CANNOT = {
    "face": {
        SEVERAL_AGENTS: Refusal("a Gymnasium env has one agent", "Use one agent"),
        CONCURRENT_EPISODES: Refusal("a Gymnasium env has one episode", "one episode at a time"),
        UNTRAINED_EPISODES: Refusal("the trainer keeps every step", "Drop training_enabled=False"),
        BEST_ACTIONS: Refusal("the trainer alone decides whether to explore", "Drop explore=False"),
        LOGGED_ACTIONS: Refusal("the trainer stores the action that it chose", "Drop log_action"),
        FALLBACKS: Refusal("the trainer stores the action that it chose", "Drop the fallback"),
        REALTIME: Refusal("nothing steps the env during an update", "Drop realtime=True"),
    },
    "base_env": {
        BEST_ACTIONS: Refusal("one forward pass explores for all episodes or for none", "Drop explore=False"),
        FALLBACKS: Refusal("an action is stored before it is delivered", "Drop the fallback"),
        REALTIME: Refusal("nothing polls the env during an update", "Drop realtime=True"),
    },
}


def able(*features, among=PLACES):
    return [place for place in among if not CANNOT.get(place.name, {}).keys() & set(features)]


def case(place, *values, slow=False, name=""):
    """For ``parametrize``. The quick run has each kind of client and each mode, and the slow run their other pairs."""
    slow = slow or place in (CONNECT_REMOTE, CLIENT_LOCAL)
    marks = [*place.marks, *([pytest.mark.slow] if slow else [])]
    return pytest.param(place, *values, id=f"{place.name}-{name}" if name else place.name, marks=marks)


def everywhere(*features, among=PLACES, slow=()):
    """Run the test with each ``place`` that has these features."""
    return pytest.mark.parametrize("place", [case(place, slow=place in slow) for place in able(*features, among=among)])


class Site:
    """One place, running. Leaving its block closes the drivers and then the server, and raises what a sampler did.

    Args:
        hook: The driver's ``on_episode_closed``, plain or async.
        multi: The env has several agents.
        trainer: Arguments for the place's trainer.
        server: Arguments for the server alone.
        max_concurrent, on_limit: For the env that is sampled, so over a link they hold for all its clients.
        idle_timeout, action_timeout: For the driver's env. A ``PolicyClient`` takes neither, so there for the server.
        realtime: For both envs.
        Any other, such as ``record``: For ``play``, ``connect`` or ``PolicyClient``, and elsewhere for the env.

    Attributes:
        driver: The env or the ``PolicyClient`` to call. Its ``reports`` are those that its hook has been given.
        env: The env that is sampled, which has ``reports`` too: the server, or else the driver.
    """

    def __init__(
        self, place, *, actions=ACTIONS, observations=OBSERVATIONS, multi=False, trainer=(), server=(), **options
    ):
        self.place, self.multi = place, multi
        self._spaces, self._for_trainer, self._for_server = (actions, observations), dict(trainer), dict(server)
        self._options, self._limit = options, options.get("max_concurrent")
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        options = self._options
        with contextlib.ExitStack() as stack:
            self._stack = stack
            if self.place.link:
                timeouts = ("idle_timeout", "action_timeout") if self.place.link == "client" else ()
                own = {**_take(options, "max_concurrent", "on_limit", *timeouts), **self._for_server}
                if "realtime" in options:
                    own["realtime"] = options["realtime"]
                self.env = (MultiServer if self.multi else Server)(*self._spaces, port=0, **own)
                self._sample()
                self.driver = self.join(**options)
            else:
                if self.place.trainer is trainers.Play:
                    self._for_trainer.update(_take(options, "record"))
                self.env = self.driver = (MultiDriver if self.multi else Driver)(*self._spaces, **options)
                self._sample()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error):
        return self._stack.__exit__(*error)

    def join(self, hook=None, **options):
        """Another client of the server. ``connect`` gives its env what it does not take itself."""
        options = {"inference_mode": self.place.mode, "link_timeout": LINK_TIMEOUT, **options}
        if self.place.link == "client":
            options.pop("realtime", None)
            return self._stack.enter_context(Client(self.env.address, hook, **options))
        arguments = _take(options, *inspect.signature(connect).parameters)
        env = (MultiDriver if self.multi else Driver)(*self._spaces, hook=hook, **options)
        self._serve(env, Call(connect, env, self.env.address, **arguments))
        return env

    @contextlib.contextmanager
    def stalled(self):
        """The trainer stops at its next chance: RLlib's after a fragment. A local client goes on for its window."""
        self.trainer.awake.clear()
        try:
            yield
        finally:
            self.trainer.awake.set()

    def rows(self, width=1):
        """All that the trainer has got, in the default spaces.

        RLlib holds back a fragment that is not full, for each of the ``width`` episodes that were open together. So
        this first plays as many episodes of filler, until enough of their rows have come.
        """
        if self.trainer.sampler in samplers.BASE_ENVS and self._limit != 1:  # A limit of one has no room for two.
            # An episode that begins before the last one's end is read gets a second fragment, which needs filling too.
            width = max(width, 2)
        # A server takes its episodes in turns, so filler could overtake the steps that a local client has sent ahead.
        eventually(lambda: self.env.episode_stats().open <= self.driver.episode_stats().open, PATIENCE)
        rows, wanted = self.trainer.rows, 3 * width * max(self.trainer.fragment, 3)
        filler, reward = ({0: FILLER}, {0: 0}) if self.multi else (FILLER, 0)
        for _ in range(1000):
            if sum(row.observation == FILLER for row in rows[:]) >= wanted:
                return [row for row in rows[:] if row.observation != FILLER]
            episodes = [self.driver.start_episode() for _ in range(width)]
            for episode in episodes * 3:
                self.driver.get_action(episode, filler)
                self.driver.log_returns(episode, reward)
            for episode in episodes:
                self.driver.end_episode(episode, filler)
        raise AssertionError("the trainer gets no rows")

    def _sample(self):
        self.trainer = self.place.trainer(self.env, **self._for_trainer)
        self._stack.callback(self.trainer.release)
        self._serve(self.env, Call(self.trainer.run))
        self._stack.callback(self.trainer.awake.set)

    def _serve(self, env, call):
        """``call`` blocks until ``env`` has closed."""
        env.serving = call
        self._stack.callback(call.result, PATIENCE)
        self._stack.callback(env.close)
        eventually(lambda: env.ident is not None or not call.blocked, PATIENCE)
        if env.ident is None:
            call.result()


def _take(options, *names):
    return {name: options.pop(name) for name in names if name in options}


def keeping(reports, hook):
    """A hook that adds each report to ``reports`` and then calls ``hook``. It is async if that is."""

    def plain(report):
        reports.append(report)
        return hook(report) if hook else None

    async def awaiting(report):
        await plain(report)

    return awaiting if inspect.iscoroutinefunction(hook) else plain


class Driver(SafeExternalEnv):
    """Its ``run()`` only waits, since the test makes the calls."""

    def __init__(self, actions, observations, hook=None, **options):
        super().__init__(actions, observations, **options)
        self.reports, self._closing = [], threading.Event()
        self.on_episode_closed = keeping(self.reports, hook)

    def run(self):
        self._closing.wait()

    def close(self):
        self._closing.set()


class MultiDriver(Driver, SafeExternalMultiAgentEnv):
    pass


class Server(PolicyServer):
    def __init__(self, *spaces, **options):
        super().__init__(*spaces, **options)
        self.reports = []

    def on_episode_closed(self, report):
        self.reports.append(report)


class MultiServer(Server, MultiAgentPolicyServer):
    pass


class Client(PolicyClient):
    def __init__(self, address, hook=None, **options):
        self.reports = []
        super().__init__(address, on_episode_closed=keeping(self.reports, hook), **options)
