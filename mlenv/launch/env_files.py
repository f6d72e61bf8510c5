"""The `.env` files of a launcher: which they are, and what its ranks and its user are told."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from mlenv.core.wording import listed, on_one_line
from mlenv.errors import ConfigError
from mlenv.launch.processes.folder import Folder
from mlenv.registry.dotenv_file import read_named
from mlenv.registry.dotenv_search import EXPORTED_KEYS, FOUND_COPY, FOUND_IN
from mlenv.registry.exports import is_for_ranks, is_left_to_script, keys_of_rank
from mlenv.registry.state import state
from mlenv.runtime import interfaces


def read_env_files(script: str | None, paths: Sequence[str]) -> None:
    """Find `.env` as `script` would, and add the files of `--env-file`. Call this first of all."""
    if script is not None:
        state.act_for(script)
    dotenv = state.dotenv()
    for path in filter(None, paths):  # a launch script may pass on an empty variable
        dotenv = dotenv.with_file(read_named(path, "--env-file"))
    state.use_dotenv(dotenv)


def hand_down_found_file(folder: Folder) -> dict[str, str]:
    """Copy the found file into a job's folder, and return the variables that lead ranks to it.

    Its keys are not exported, and an edit for the next experiment must not reach a rank that
    starts again.
    """
    found = state.dotenv().own
    if found is None or found.is_named:
        return {}
    copy = folder.file("dotenv")
    if not os.path.exists(copy):
        with open(copy, "wb") as file:
            file.write(found.text.encode(errors="surrogateescape"))
    return {FOUND_IN: os.path.dirname(found.path), FOUND_COPY: copy}


def lines_after_failure(environ: Mapping[str, str]) -> list[str]:
    """Return what a rank that has started with `environ` owes to `.env`, and may have failed of.

    The script need not know of the file, and its user may have forgotten it.
    """
    entries = keys_of_rank(environ).entries()
    exported = environ.get(EXPORTED_KEYS, "").split(os.pathsep)
    taken = [entry for key, entry in entries.items() if key in exported and not entry.is_named]
    lines = []
    if taken:
        keys = listed([f"{entry.key} ({entry.source})" for entry in taken])
        lines.append(f"the ranks had these keys from a .env that mlenv found: {keys}.")
    for entry in entries.values():
        if is_left_to_script(entry) and is_for_ranks(entry, environ):
            lines.append(f"{entry.key} (from {entry.source}) was left out: it {entry.problem}.")

    # Only now, since a script that uses neither backend does well with a wrong interface.
    in_effect = {key: each for key, each in entries.items() if environ.get(key) == each.text}
    try:
        interfaces.check_named(
            environ,
            lambda key: in_effect[key].source,
            gloo=interfaces.GLOO in in_effect,
            nccl=interfaces.NCCL in in_effect,
        )
    except ConfigError as error:
        lines.append(str(error))
    return [on_one_line(line) for line in lines]
