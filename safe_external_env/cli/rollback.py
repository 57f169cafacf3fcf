"""``rollback``: have training go on from an earlier save."""

from __future__ import annotations

import argparse
from typing import Any

from ..saves.folder import Folder


def add_parser(commands: Any) -> None:
    summary = "have training go on from the weights of an earlier save, and reject the later ones"
    parser = commands.add_parser("rollback", help=summary, description=summary)
    parser.add_argument("folder", metavar="FOLDER", help="what train() was given")
    parser.add_argument("name", metavar="NAME", help="a save, as `show FOLDER` lists it, or `best`")
    parser.set_defaults(run=rollback)


def rollback(options: argparse.Namespace) -> int:
    target, rejected = Folder(options.folder).roll_back(options.name)
    print(f"Rolled back to save {target.name}. The replay buffer and the count of steps are kept.")
    if rejected:
        first, last = rejected[0].name, rejected[-1].name
        print(f"Save {first} is rejected." if first == last else f"Saves {first} to {last} are rejected.")
    print("A running trainer takes this up, and then makes a new save. Otherwise the next start does.")
    return 0
