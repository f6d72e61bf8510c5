"""The files and JSON in which platforms list their hosts. Bad input is a `ValueError`."""

from __future__ import annotations

import os
from typing import Any

from mlenv.core.parsers import parse_host

_HEAD_SIZE = 4096
LEAVE_IT = "Leave it as the platform set it"


def first_hosts_in_file(path: str) -> list[str]:
    """Return the hosts at the top of a file with one on each line."""
    fix = "Make it readable on every node, or name the master in MASTER_ADDR"
    if not os.path.isfile(path):  # opening a pipe would block
        raise ValueError(f"names no file. {fix}")
    try:
        with open(path, errors="replace") as file:
            lines = file.read(_HEAD_SIZE).splitlines()
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}. {fix}") from None
    names = [line.split()[0] for line in lines if line.strip()][:2]
    try:
        return [parse_host(name) for name in names or [""]]
    except ValueError:
        raise ValueError("does not list hosts. Name the master in MASTER_ADDR") from None


def parse_json(text: str) -> Any:
    import json

    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not JSON ({error}). {LEAVE_IT}") from None


def listed_host(text: str) -> str:
    try:
        return parse_host(text)
    except ValueError:
        raise ValueError(f"lists {text[:80]!r}, which is no host. {LEAVE_IT}") from None
