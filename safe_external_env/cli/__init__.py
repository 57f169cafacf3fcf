"""The command ``safe-external-env``. Each module here adds its commands, and is a thin layer on the library."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from .. import __version__
from ..errors import LinkError, SafeExternalEnvError
from . import operate, rollback, serve, show
from .text import plain

NAME = "safe-external-env"
UNREACHABLE, BAD_INPUT, INTERRUPTED = 1, 2, 130  # Exit statuses.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(BAD_INPUT, f"{self.prog}: {plain(message)}. See `{self.prog} --help`.\n")


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:  # This process is the command.
        # No command needs Ray, and `serve` builds an env, which derives from RLlib's class if that can be imported.
        sys.modules.setdefault("ray", None)  # type: ignore[arg-type]
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A rig's name may be one that this terminal cannot encode.
            stream.reconfigure(errors="backslashreplace")
    parser = _Parser(
        prog=NAME,
        description="See, pause and serve rigs, read recordings, and roll back saves.",
        epilog=f"The exit status is {UNREACHABLE} if the server or a rig cannot be reached, or the token is refused, "
        f"and {BAD_INPUT} for bad input. `python -m safe_external_env` is the same command.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (operate, serve, show, rollback):
        module.add_parser(commands)
    options = parser.parse_args(arguments)
    try:
        status: int = options.run(options)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # As with `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (SafeExternalEnvError, ValueError, OSError, ImportError) as error:
        print(f"{NAME}: {plain(error)}", file=sys.stderr)
        return UNREACHABLE if isinstance(error, LinkError) else BAD_INPUT
