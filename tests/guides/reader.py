"""Follows a guide as its reader would: saves the files that the page shows, and types its commands."""

import os
import re
import shlex
import sys

from testkit.servers import free_port
from testkit.terminal import Terminal

from ..test_docs import ROOT

NOT_RUN = ("pip install ", "cd ", "export ")  # The tests have their own install, folder and variables.


def guide(name):
    return (ROOT / "docs" / "guides" / f"{name}.md").read_text()


def blocks(page, languages):
    return re.findall(rf"^```({languages})\n(.*?)^```", page, re.MULTILINE | re.DOTALL)


def files_of(page):
    """Each block of code, under the name in its first line. Of a diff, the side after the change."""
    files = {}
    for language, code in blocks(page, r"(?!sh\n)\w+"):
        if language == "diff":
            code = "".join(line[1:] + "\n" for line in code.splitlines() if not line.startswith("-"))
        files[re.match(r"(?:#|//) (\S+)\n", code)[1]] = code
    return files


def commands_of(page):
    return {line.partition("  # ")[0] for _, code in blocks(page, "sh") for line in code.splitlines()}


class Reader:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.commands, self.typed, self.terminals = set(), set(), []
        path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
        self.variables = {**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}

    def open(self, page, smaller):
        """Save a guide's files, with each key of ``smaller`` replaced by its value."""
        files = files_of(page)
        assert [old for old in smaller if old not in "".join(files.values())] == []
        for file, code in files.items():
            (self.folder / file).write_text(self.on_loopback(replaced(code, smaller)))
        self.commands |= commands_of(page)
        assert [file for file in files if not self.is_used(file, files)] == []

    def is_used(self, file, files):
        imported = f"from {file.partition('.')[0]} import" in "".join(files.values())
        return imported or any(file in command.split() for command in self.commands)

    def on_loopback(self, text):
        return replaced(text, {"0.0.0.0": "127.0.0.1", "//trainer": "//127.0.0.1", "9900": str(self.port)})

    def export(self, command, value):
        assert command in self.commands
        self.variables[re.match(r"export (\w+)=", command)[1]] = value

    def start(self, command, changes=None):
        assert command in self.commands, "the guide has no such command"
        self.typed.add(command)
        program, *arguments = shlex.split(self.on_loopback(replaced(command, changes or {})))
        programs = {"python": [sys.executable], "safe-external-env": [sys.executable, "-m", "safe_external_env"]}
        self.terminals.append(Terminal([*programs.get(program, [program]), *arguments], self.folder, self.variables))
        return self.terminals[-1]

    def run(self, command, changes=None):
        return self.start(command, changes).finish()

    def commands_left(self):
        return {command for command in self.commands - self.typed if not command.startswith(NOT_RUN)}

    def close(self):
        for terminal in self.terminals:
            terminal.close()


def replaced(text, changes):
    for old, new in changes.items():
        text = text.replace(old, new)
    return text
