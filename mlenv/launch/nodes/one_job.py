"""Whether the nodes that have met are one job: the same flags, command and script."""

from __future__ import annotations

import codecs
import hashlib
import importlib.machinery
import json
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlenv.core.wording import grouped, listed
from mlenv.errors import ConfigError
from mlenv.launch.command import Command, Kind
from mlenv.launch.nodes.events import NodeProfile


@dataclass(frozen=True)
class NodeCommand:
    """What this node was told to run."""

    words: list[str]
    is_count_given: bool  # by --nnodes, with which the user says that the nodes are one job
    script: str  # as the other nodes would name it; empty for a program
    script_path: str

    @classmethod
    def of(cls, command: Command, *, is_count_given: bool) -> NodeCommand:
        target = command.words[0]
        if command.kind is Kind.SCRIPT:
            path = os.path.join(target, "__main__.py") if os.path.isdir(target) else target
            return cls(command.words, is_count_given, os.path.normpath(path), path)
        if command.kind is Kind.MODULE:
            path = _file_of(target)
            return cls(command.words, is_count_given, f"{target} ({os.path.basename(path)})", path)
        return cls(command.words, is_count_given, script="", script_path="")

    def digest(self) -> str:
        """Return what stands for the command in the store. Its words may hold a secret."""
        return _digest(json.dumps(self.words).encode())

    def script_digest(self) -> str:
        """Return what stands for the script as it is now; empty if there is none to read."""
        if not os.path.isfile(self.script_path):  # a pipe could be read only once
            return ""
        try:
            source = Path(self.script_path).read_bytes()
        except OSError:
            return ""
        return _digest(source.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n"))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _file_of(module: str) -> str:
    """Return the file that `python -m` would run, or "". No package is imported to find it."""
    folders = [os.getcwd(), *sys.path]
    for name in [*module.split("."), "__main__"]:
        spec = importlib.machinery.PathFinder.find_spec(name, folders)
        if spec is None:
            return ""
        if spec.submodule_search_locations is None:
            return spec.origin or ""
        folders = list(spec.submodule_search_locations)
    return ""


def find_difference(nodes: Sequence[NodeProfile]) -> str:
    """Return why these nodes are not one job, or ""."""
    return (
        _other_id([node.given_id for node in nodes])
        or _other_range(nodes)
        or _other_command(nodes)
        or _other_script(nodes)
    )


def _other_range(nodes: Sequence[NodeProfile]) -> str:
    hosts_by_range = grouped((_range_of(node), node.host) for node in nodes)
    if len(hosts_by_range) == 1:
        return ""
    found = "; ".join(f"{text} on {listed(hosts)}" for text, hosts in hosts_by_range.items())
    return f"the nodes differ in --nnodes: {found}. Give them the same."


def _other_command(nodes: Sequence[NodeProfile]) -> str:
    if all(node.is_count_given for node in nodes):
        return ""
    found = _who_differs(nodes, lambda node: node.command_digest)
    if not found:
        return ""
    return (
        f"the nodes were joined into one job without --nnodes, but their commands differ: "
        f"{found}. If each is a job of its own, pass --standalone. If they are one job, pass "
        f"--nnodes {nodes[0].max_nodes}."
    )


def _other_script(nodes: Sequence[NodeProfile]) -> str:
    nodes_by_script = grouped((node.script, node) for node in nodes if node.script_digest)
    for script, group in nodes_by_script.items():
        if found := _who_differs(group, lambda node: node.script_digest):
            return f"the nodes' copies of {script} differ: {found}. Give them the same file."
    return ""


def check_ids(ids: Sequence[str]) -> None:
    if why := _other_id(ids):
        raise ConfigError(why)


def _other_id(ids: Sequence[str]) -> str:
    names = sorted(set(ids))
    if len(names) == 1:
        return ""
    return (
        f"the nodes that met differ in --rdzv-id: {', '.join(map(repr, names))}. Give them "
        "the same or, if these are two jobs, each its own port."
    )


def _range_of(node: NodeProfile) -> str:
    if node.min_nodes == node.max_nodes:
        return str(node.max_nodes)
    return f"{node.min_nodes}:{node.max_nodes}"


def _who_differs(nodes: Sequence[NodeProfile], trait: Callable[[NodeProfile], str]) -> str:
    """Return `one on node01, node02; another on node03`, the most common first, or ""."""
    groups = grouped((trait(node), node.name) for node in nodes)
    usual, *others = sorted(groups.values(), key=len, reverse=True)
    if not others:
        return ""
    rest = [f"another on {listed(names)}" for names in others]
    return listed([f"one on {listed(usual)}", *rest], "; ")
