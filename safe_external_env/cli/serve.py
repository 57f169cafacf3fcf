"""The command ``serve``: ``play`` on a ``PolicyServer``, with a policy file that may be replaced meanwhile."""

from __future__ import annotations

import argparse
import logging
import os
from typing import TYPE_CHECKING, Any

from ..core.notices import logger
from ..errors import InvalidPolicyError, InvalidStepError
from ..remote import tokens
from ..samplers.interface import EnvHandle, handle_of
from ..samplers.play import FilePlayer, answer, capabilities
from .text import plain

if TYPE_CHECKING:
    from ..remote.server import PolicyServer

LOOK_INTERVAL = 0.5


def add_parser(commands: Any) -> None:
    summary = "serve a policy file to clients, with no training"
    epilog = (
        f"Any host but loopback needs a token for clients, in the variable {tokens.CLIENT}. With one, status, pause "
        f"and resume need another, in {tokens.OPERATOR}."
    )
    details = (
        "Serve a policy file to clients, with no training. With one agent, clients that infer locally get the file. "
        "If it is replaced, new episodes take it up within a second; a bad one is refused, and the old one goes on. "
        "An action that is NaN aborts only its own episode."
    )
    parser = commands.add_parser("serve", help=summary, description=details, epilog=epilog)
    parser.add_argument("policy", metavar="POLICY", help="a file from export_policy; replace it to update the policy")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen at (default: %(default)s)")
    parser.add_argument("--port", type=int, default=9900, help="0 takes any free one (default: %(default)s)")
    parser.add_argument("--record", metavar="FOLDER", help="record every step there")
    parser.add_argument("--multi-agent", action="store_true", help="clients send dicts by agent id")
    parser.add_argument(
        "--no-tls", action="store_true", help="no TLS despite a token, for a proxy or for clients in other languages"
    )
    parser.set_defaults(run=_serve)


def _serve(options: argparse.Namespace) -> int:
    file = _PolicyFile(options.policy)
    policy = file.load()
    server = _make_server(options, policy)
    handle = handle_of(server)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logger.setLevel(logging.INFO)

    def serve() -> None:
        player = FilePlayer(handle, policy)
        handle.attach(capabilities())
        handle.begin()
        handle.supervisor.spawn(lambda: _follow(file, player, handle), "policy-file")
        print(plain(f"Serving {options.policy} at {server.address}"), flush=True)
        while True:  # Until the server is closed, which makes take() raise.
            for step in handle.take():
                try:
                    answer(handle, player, step)
                except ValueError as error:  # One client's huge observation can give NaN. The others must go on.
                    handle.abort([step.episode], InvalidStepError(f"The policy gave no action: {error}"), raised=True)

    handle.run_to_end(serve)
    return 0


def _make_server(options: argparse.Namespace, policy: Any) -> PolicyServer:
    from ..remote.server import MultiAgentPolicyServer, PolicyServer
    from ..remote.server.access import check_tokens

    token, operator_token = tokens.read(tokens.CLIENT), tokens.read(tokens.OPERATOR)
    try:  # The server checks this too, but its error could not be told from those about other arguments.
        check_tokens(options.host, token, operator_token, keyed=not options.no_tls)
    except ValueError as error:
        raise ValueError(f"{error} This command reads them from {tokens.CLIENT} and {tokens.OPERATOR}.") from None
    server_class = MultiAgentPolicyServer if options.multi_agent else PolicyServer
    return server_class(
        policy.action_space,
        policy.observation_space,
        host=options.host,
        port=options.port,
        token=token,
        operator_token=operator_token,
        ssl=False if options.no_tls else None,
        record=options.record,
        realtime=True,  # There is no learner to wait for, so it suits a rig that insists on this.
    )


class _PolicyFile:
    def __init__(self, path: str) -> None:
        self.path = path
        self._last_read: object = None

    def load(self) -> Any:
        from ..policies import load_policy

        # Noted before the read, so that a file that is still being written counts as changed again afterwards.
        self._last_read = self._identity()
        return load_policy(self.path)

    def has_changed(self) -> bool:
        return self._identity() != self._last_read

    def _identity(self) -> object:
        try:
            status = os.stat(self.path)
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _follow(file: _PolicyFile, player: FilePlayer, handle: EnvHandle) -> None:
    """Take up each replacement of the file."""
    replacements = 0
    while not handle.supervisor.stopped.wait(LOOK_INTERVAL):
        if not file.has_changed():
            continue
        try:
            policy = file.load()
            # A file with no version of its own is numbered, so that ``status`` shows which one a rig has.
            version = policy.snapshot.version = policy.snapshot.version or replacements + 1
            player.replace(policy)
        except (InvalidPolicyError, OSError) as error:
            logger.error("%s", plain(f"The changed file is refused, and the earlier policy goes on. {error}"))
        else:
            replacements += 1
            logger.info("%s", plain(f"New episodes get the changed {file.path}, as version {version}."))
