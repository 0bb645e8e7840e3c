"""Looks up what Lightning does not export."""

from importlib import import_module
from operator import attrgetter
from typing import Any

from ...plugins.environments import ClusterEnvironment

ROOT = __name__.rsplit(".", 3)[0]


def private(module: str, name: str) -> Any:
    return attrgetter(name)(import_module(f"{ROOT}.{module}"))


def fabric(module: str) -> Any:
    """A module of the Fabric that this Lightning is built on: each of Lightning's two packages has its own."""
    return import_module(f"{ClusterEnvironment.__module__.partition('.plugins.')[0]}.{module}")
