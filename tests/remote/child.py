"""Runs a function of ``children`` in a process of its own. That module changes logging, so it is not imported here."""

from testkit.children import ChildProcess


class Child(ChildProcess):
    module = "tests.remote.children"
