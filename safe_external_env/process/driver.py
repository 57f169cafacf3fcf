"""All that the library keeps for one env, and the start and end of its ``run()``."""

from __future__ import annotations

import contextlib
import sys
import threading
import traceback
from collections.abc import Mapping, Sequence
from typing import Any, Callable

from ..core import messages
from ..core.hooks import HOOK_WAIT
from ..core.ledger import AgentId
from ..core.lifecycle import Lifecycle
from ..core.notices import logger
from ..core.records import Step
from ..errors import EnvClosedError, InvalidStepError
from ..values.schema import Schema
from . import shutdown
from .claim import Claim

UNWIND_WAIT = 3.0
_UNWIND_BEFORE_OWN_CLOSE = 0.5


class Driver:
    """Lives on the env under one private name, so that a subclass may use every other."""

    def __init__(
        self,
        env: Any,
        lifecycle: Lifecycle,
        schema_class: type[Schema],
        *,
        realtime: bool,
        exclusive: str | None,
    ) -> None:
        self.env = env
        self.lifecycle = lifecycle
        self.realtime = realtime
        self.keeper = threading.current_thread()  # The thread that built the env, or that samples it.
        self.halted = threading.Event()
        self.face: Any = None
        self.side_channel = threading.local()  # Carries what a subclass's override does not pass on.
        self._exclusive = exclusive
        self._claim: Claim | None = None
        self._schema = schema_class(env.observation_space, env.action_space, lifecycle.notices)
        self._lock = threading.RLock()
        self._started = False
        self._watched = False
        self._run_finished = threading.Event()
        self._waited_for_run = False
        self._own_closes: dict[object, bool] = {}  # Each that has begun, and whether it has finished.
        self._own_close_finished = threading.Condition(self._lock)

    @property
    def schema(self) -> Schema:
        """The converters for the env's spaces, which a subclass may have replaced since ``__init__``."""
        schema, env = self._schema, self.env
        if env.observation_space is not schema.observation.space or env.action_space is not schema.action.space:
            schema = self._schema = type(schema)(env.observation_space, env.action_space, self.lifecycle.notices)
        return schema

    def watch(self) -> None:
        """Have the env closed when the process ends."""
        if not self._watched and not self.lifecycle.closed:
            self._watched = True
            shutdown.watch(self)

    def start(self) -> bool:
        """Claim the device and start ``run()``. False if that has happened before."""
        with self._lock:
            if self._started:
                return False
            if self.lifecycle.closed:
                raise messages.env_closed()
            if self._exclusive is not None and self._claim is None:
                self._claim = Claim(self._exclusive, type(self.env).__name__)
            self._watched = True
            shutdown.watch(self)
            # The env stays the thread, as upstream, so that join() and is_alive() keep their meaning.
            run, own = self.env.run, vars(self.env).get("run")
            self.env.run = lambda: self._supervise(run, own)
            threading.Thread.start(self.env)
            self._started = True
        return True

    def begin_sampling(self) -> None:
        self.keeper = threading.current_thread()
        if self.env.ident is None:
            self.env.start()  # Through a subclass's override, as upstream.

    def answer(self, steps: Sequence[Step], actions: Sequence[Mapping[AgentId, Any]]) -> None:
        """Hand out the policy's actions. A bad one, such as NaN, aborts its episode and reaches no motor."""
        converter = self.schema.policy_action.converter
        good, converted, failure = [], [], None
        for step, by_agent in zip(steps, actions):
            checked = {}
            try:
                if step.logged is None:
                    for agent_id, action in by_agent.items():
                        checked[agent_id] = converter(agent_id)(action)
            except InvalidStepError as error:
                failure = error
                self.lifecycle.abort([step.episode], error)
            else:
                good.append(step)
                converted.append(checked)
        self.lifecycle.handoff.answer(good, converted)
        if failure:
            raise failure

    def close(self, own_close: Callable[..., Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        """Close the episodes, then run a subclass's ``close`` if it has not run, then wait for ``run()``."""
        if self.interrupted():
            threading.Thread(target=self.close, args=(own_close, *args), kwargs=kwargs, daemon=True).start()
            return None
        self.halt()
        if self.lifecycle.settle():
            self.lifecycle.join_threads()
        else:
            self.lifecycle.notices.once("stuck hook", f"on_episode_closed is still running after {HOOK_WAIT:g} s.")
        outermost = not getattr(self.side_channel, "closing", False)
        self.side_channel.closing = True
        try:
            return self._run_once(own_close, args, kwargs) if own_close else None
        finally:
            if outermost:
                self.side_channel.closing = False
                self._let_go()

    def halt(self) -> None:
        self.lifecycle.close()
        self.halted.set()

    def shut(self) -> None:
        """Close by way of the class, since an instance may use the name ``close`` for something else."""
        close = type(self.env).close
        try:
            close(self.env) if callable(close) else self.close()
        except Exception:
            logger.exception("%s.close() raised.", type(self.env).__name__)

    def interrupted(self) -> bool:
        return self.lifecycle.interrupted()

    def _supervise(self, run: Callable[[], object], own: object) -> None:
        if own is None:
            del self.env.run
        else:
            self.env.run = own
        cause = None
        try:
            run()
        except BaseException as error:
            cause = error
        expected = self.lifecycle.closed and isinstance(cause, EnvClosedError)
        self.lifecycle.driver_stopped(cause)
        if cause is not None and not expected:
            logger.error("%s.run() raised, so its episodes are aborted.", type(self.env).__name__, exc_info=cause)
        if not self.lifecycle.closed:
            self.lifecycle.settle()
        self._run_finished.set()

    def _run_once(self, own_close: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self._lock:
            if own_close in self._own_closes:
                return None
            self._own_closes[own_close] = False
        try:
            try:
                # It may release what run() is using; but it may also be what tells run() to return.
                self._wait_for_run(_UNWIND_BEFORE_OWN_CLOSE)
            finally:  # Even after Ctrl-C in that wait.
                result = own_close(self.env, *args, **kwargs)
        finally:
            with self._lock:
                self._own_closes[own_close] = True
                self._own_close_finished.notify_all()
        return result

    def _wait_for_run(self, timeout: float) -> bool:
        """False if ``run()`` is still going."""
        if self.env is threading.current_thread() or not self._started:
            return True
        if not self._run_finished.wait(0 if self._waited_for_run else timeout):
            return False
        with contextlib.suppress(TypeError):  # A subclass's own ``_stop`` flag breaks join() on some Pythons.
            threading.Thread.join(self.env, timeout)
        return True

    def _let_go(self) -> None:
        # Another thread may be in the subclass's close(), still using the device; it lets go when done.
        with self._lock:
            patience = 0 if self.env is threading.current_thread() else HOOK_WAIT
            if not self._own_close_finished.wait_for(lambda: all(self._own_closes.values()), patience):
                return
        try:
            if not self._wait_for_run(UNWIND_WAIT):
                self._waited_for_run = True
                frame = sys._current_frames().get(self.env.ident)
                calls = [call for call in traceback.extract_stack(frame) if call.name == "run"] if frame else []
                where = f", at {calls[-1].filename}:{calls[-1].lineno}" if calls else ""
                self.lifecycle.notices.once(
                    "stuck run",
                    f"run() is still going {UNWIND_WAIT:g} s after close(){where}. Let EnvClosedError "
                    "propagate, or have the subclass's own close() tell run() to return.",
                )
        finally:
            with self._lock:
                claim, self._claim = self._claim, None
            if claim:
                claim.release()
            shutdown.forget(self)
