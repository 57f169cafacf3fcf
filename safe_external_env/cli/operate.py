"""The commands ``status``, ``pause`` and ``resume``."""

from __future__ import annotations

import argparse
import json
import sys
import time
from datetime import datetime
from typing import TYPE_CHECKING, Any

from ..errors import LinkError
from ..remote import tokens
from .text import plain, table

if TYPE_CHECKING:
    from ssl import SSLContext

    from ..remote.operator_client import OperatorClient

WATCH_INTERVAL = 1.0
_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_COLUMNS = ("rig", "state", "address", "mode", "open", "last step", "steps/s", "late", "lost", "latency", "weights")


def add_parser(commands: Any) -> None:
    def add(name: str, summary: str, details: str) -> argparse.ArgumentParser:
        epilog = f"A server with a token needs its operator's token, in the variable {tokens.OPERATOR}."
        parser: argparse.ArgumentParser = commands.add_parser(name, help=summary, description=details, epilog=epilog)
        parser.add_argument("address", metavar="ADDRESS", help="the server's, such as ws://trainer:9900")
        tls = parser.add_mutually_exclusive_group()
        tls.add_argument("--no-tls", action="store_true", help="send the token in the clear, for ssl=False")
        tls.add_argument("--ca-file", metavar="FILE", help="for a wss:// address, trust the certificates in this file")
        return parser

    status = add(
        "status",
        "show a server and its rigs",
        "Show a server, and each rig that is connected or has lately gone. A rig is the clients with one name, and a "
        "client without one is unnamed-N. A late step got its fallback, a lost one never reached the server, and the "
        "driver of a reaped episode had gone silent. Steps/s is over the last 10 seconds, and the latency is the "
        "median and the worst of the last 100 actions. If the weights grow old, the trainer may have hung.",
    )
    status.add_argument("--watch", action="store_true", help="show it again each second, through restarts too")
    status.add_argument("--json", action="store_true", help="print one line of JSON, with its times in seconds")
    status.set_defaults(run=_status)

    pause = add(
        "pause",
        "let open episodes finish, and hold the next",
        "Let open episodes finish, and hold the next. The pause outlasts a restart of the trainer or of the rig, but "
        "not of both at once. It is no lock-out: cut the power before you reach in.",
    )
    pause.add_argument("rig", metavar="RIG", nargs="?", help="a name that status shows (default: all rigs)")
    pause.add_argument("--abort", action="store_true", help="close the open episodes now, which runs their hooks")
    pause.set_defaults(run=_pause)

    resume = add(
        "resume",
        "end a pause, the server's or a rig's own",
        "End a pause: the server's, or one that a connected rig has made itself, as after max_aborts. A rig that you "
        "name goes on even while all others stay paused.",
    )
    resume.add_argument("rig", metavar="RIG", nargs="?", help="a name that status shows (default: all rigs)")
    resume.set_defaults(run=_resume)


def _client(options: argparse.Namespace) -> OperatorClient:
    from ..remote.operator_client import OperatorClient  # Only now, so that the other commands load no networking.

    token = tokens.read(tokens.OPERATOR)
    if options.ca_file is not None:
        return OperatorClient(options.address, token, _trusting(options.ca_file))
    return OperatorClient(options.address, token, False if options.no_tls else None)


def _trusting(path: str) -> SSLContext:
    import ssl

    # Not create_default_context: from Python 3.13, it refuses an authority made by the usual openssl command.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context.load_verify_locations(path)
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}. --ca-file needs certificates in PEM.") from None
    return context


def _pause(options: argparse.Namespace) -> int:
    reply = _client(options).ask({"type": "pause", "rig": options.rig, "abort": options.abort})
    still_open = reply["open_episodes"]
    left = f" Open episodes, which may finish: {still_open}. --abort closes them now." if still_open else ""
    print(plain(f"Paused {_whom(options)}.{left}"))
    return 0


def _resume(options: argparse.Namespace) -> int:
    reply = _client(options).ask({"type": "resume", "rig": options.rig})
    if reply.get("out_of_reach"):
        raise LinkError(
            f"These rigs have paused themselves and are not connected, so they stay paused: "
            f"{', '.join(reply['out_of_reach'])}. Resume them when they are back."
            + (" All others are resumed." if options.rig is None else "")
        )
    print(plain(f"Resumed {_whom(options)}."))
    return 0


def _whom(options: argparse.Namespace) -> str:
    return "all rigs" if options.rig is None else f"rig {options.rig}"


def _status(options: argparse.Namespace) -> int:
    client = _client(options)
    render = json.dumps if options.json else _describe_server
    if not options.watch:
        print(render(client.ask({"type": "status"})))
        return 0
    text = render(client.ask({"type": "status"}))  # A wrong address or token fails at once.
    while True:
        clear = _CLEAR_SCREEN if sys.stdout.isatty() and not options.json else ""
        print(clear + text, flush=True)
        time.sleep(WATCH_INTERVAL)
        try:
            text = render(client.ask({"type": "status"}))
        except LinkError as error:  # The trainer may be restarting.
            text = json.dumps({"type": "error", "message": str(error)}) if options.json else plain(error)


def _describe_server(status: dict[str, Any]) -> str:
    counts, rigs = status["counts"], status["rigs"]
    state = "Training" if status["trains"] else "Serving"
    weights = f"weights' version {_or_dash(status['weights_version'])}"
    if status["weights_age"] is not None:
        weights += f", from {_duration(status['weights_age'])} ago"
    limit = "" if status["max_concurrent"] is None else f" of {status['max_concurrent']}"
    closed = ", ".join(f"{counts[outcome]} {outcome}" for outcome in ("ended", "aborted", "reaped", "evicted"))
    lines = [
        f"{state}{_pause_note(status)}; up {_duration(status['uptime'])}; {weights}",
        f"Episodes: {counts['open']}{limit} open, {counts['waiting']} waiting, {closed}, {counts['rejected']} rejected",
        f"Steps: {counts['late_actions']} late, {counts['lost_steps']} lost, {counts['unrecorded_steps']} unrecorded",
    ]
    parts = ["\n".join(map(plain, lines)), table(_COLUMNS, map(_row, rigs)) if rigs else "No rig has connected."]
    of_all = status.get("pause_reason")
    notes = [plain(f"The server is paused: {of_all}")] if of_all else []
    notes += [plain(note) for rig in rigs for note in _notes(rig, of_all)]
    absent = set(status["paused_rigs"]) - {rig["name"] for rig in rigs}
    notes += [plain(f"{name}: paused if it connects") for name in sorted(absent)]
    if notes:
        parts.append("\n".join(notes))
    return "\n\n".join(parts)


def _pause_note(status: dict[str, Any]) -> str:
    """A rig that was resumed by name moves, though the server is paused."""
    if not status["paused"]:
        return ""
    resumed = [rig["name"] for rig in status["rigs"] if not rig["paused"]]
    return f", paused EXCEPT FOR {', '.join(resumed)}" if resumed else ", PAUSED"


def _row(rig: dict[str, Any]) -> list[object]:
    state = "connected" if rig["connected"] else "gone"
    since, latency = rig["since_last_step"], rig["latency"]
    return [
        rig["name"],
        f"{state}, paused" if rig["paused"] else state,
        rig["address"],
        _or_dash(rig["mode"]),
        rig["open_episodes"],
        "-" if since is None else f"{_duration(since)} ago",
        f"{rig['steps_per_second']:.1f}",
        rig["late_steps"],
        rig["lost_steps"],
        "-" if latency is None else f"{latency['median'] * 1000:.2f} ms, worst {latency['max'] * 1000:.1f}",
        _or_dash(rig["weights_version"]),
    ]


def _notes(rig: dict[str, Any], pause_of_all: str | None) -> list[str]:
    """Reasons are too long for a column."""
    notes, gone, abort = [], rig["gone"], rig["last_abort"]
    for pause in rig.get("pauses", ()):
        if pause != {"by": "server", "reason": pause_of_all}:
            notes.append(f"{rig['name']}: paused by the {pause['by']}: {pause['reason']}")
    if rig["clients"] > 1:
        notes.append(f"{rig['name']}: {rig['clients']} clients are connected under this name")
    if gone:
        notes.append(f"{rig['name']}: gone for {_duration(gone['ago'])}: {gone['reason']}")
    if abort:
        when = datetime.fromtimestamp(abort["time"]).strftime("%Y-%m-%d %H:%M:%S")
        notes.append(f"{rig['name']}: last {abort['outcome']} at {when}, {abort['reason']}")
    return notes


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _or_dash(value: object) -> object:
    return "-" if value is None else value
