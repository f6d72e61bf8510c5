"""Where the flags of `mlenv run` send each rank's output: the console, and `--log-dir`."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
from string import Template

from mlenv.core.fields import parse_index
from mlenv.errors import ConfigError, warn
from mlenv.launch.flags import Flags, Given
from mlenv.launch.processes.folder import Folder

# Torchrun's bits for the streams, in `--tee` and `--redirects`.
_STDOUT = 1
_STDERR = 2
_TORCHRUNS_PREFIX = "[${role_name}${local_rank}]:"


class LogDirectory:
    """The directory of `--log-dir`."""

    def __init__(self, given: Given) -> None:
        self._given = given
        self.path = os.path.abspath(given.text)

    def create(self, name: str) -> str:
        """Return the path of a file in it, after making sure that it can be appended to."""
        path = os.path.join(self.path, name)
        try:
            os.makedirs(self.path, exist_ok=True)
            open(path, "ab").close()
        except OSError as error:
            raise ConfigError(
                f"{self._given}: cannot write {path}: {error.strerror}. Name another directory."
            ) from None
        return path


class RankOutput:
    """Which streams of this node's ranks the console shows, with what prefix, and their files."""

    def __init__(self, flags: Flags, count: int) -> None:
        parse_streams = functools.partial(_parse_streams, count=count)
        self._teed = flags.parse("tee", parse_streams) or {}
        self._redirected = flags.parse("redirects", parse_streams) or {}
        self._shown = flags.parse("local-ranks-filter", _parse_ranks) or set(range(count))
        self._has_prefix = flags.get("prefix") is not None
        self._template = _prefix_template(flags)
        self.role = flags.parse("role", str) or "default"

        self.directory: LogDirectory | None = None
        given = flags.get("log-dir")
        if given and given.text != os.devnull:
            self.directory = LogDirectory(given)
        self._warn_of_mistakes(flags, count)

    def _warn_of_mistakes(self, flags: Flags, count: int) -> None:
        if any(self._redirected.values()) and self.directory is None:
            warn(f"{flags.get('redirects')} discards that output. Add --log-dir to keep it.")
        if min(self._shown) >= count:
            warn(f"{flags.get('local-ranks-filter')} hides all {count} rank(s). Count from 0.")
        template = flags.get("log-line-prefix-template")
        if template and not any(self._teed.values()):
            warn(f"{template} is the prefix of --tee. Add --tee 3.")

    def prefixes(self, local_rank: int, rank: int) -> tuple[bytes | None, bytes | None]:
        """Return the prefixes of a rank's stdout and stderr. None keeps one off the console."""
        return self._prefix(_STDOUT, local_rank, rank), self._prefix(_STDERR, local_rank, rank)

    def _prefix(self, stream: int, local_rank: int, rank: int) -> bytes | None:
        is_teed = self._teed.get(local_rank, 0) & stream
        is_redirected = self._redirected.get(local_rank, 0) & stream
        if local_rank not in self._shown or (is_redirected and not is_teed):
            return None
        if self._has_prefix:
            return b"[rank %d] " % rank
        if not is_teed:
            return b""
        prefix = self._template.safe_substitute(
            role_name=self.role, hostname=socket.gethostname(), rank=rank, local_rank=local_rank
        )
        return os.fsencode(prefix)

    def log_file(self, rank: int) -> str | None:
        return self.directory.create(f"rank-{rank}.log") if self.directory else None

    def error_file(self, folder: Folder, rank: int, restarts: int) -> str:
        """Return where torch's `@record` writes, and so does a rank that leaves at a limit."""
        directory = self.directory.path if self.directory else folder.path
        name = f"rank-{rank}.restart-{restarts}" if restarts else f"rank-{rank}"
        path = os.path.join(directory, f"{name}.error.json")
        with contextlib.suppress(OSError):
            os.remove(path)  # an earlier run's
        return path


def _prefix_template(flags: Flags) -> Template:
    # Not through `flags.get()`, which would strip the space at its end.
    typed = flags.all("log-line-prefix-template")
    if typed and typed[-1]:
        return Template(typed[-1])
    return Template(
        os.environ.get("PET_LOG_LINE_PREFIX_TEMPLATE")
        or os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE")
        or _TORCHRUNS_PREFIX
    )


def _parse_ranks(text: str) -> set[int]:
    try:
        return {parse_index(item.strip()) for item in text.split(",")}
    except ValueError:
        raise ValueError("is not a list of local ranks. Write it as 0 or 0,2") from None


def _parse_streams(text: str, count: int) -> dict[int, int]:
    """Return the streams' bits by local rank, from `3` for all ranks or from `0:1,1:3`."""
    with contextlib.suppress(ValueError):
        if ":" in text:
            pairs = (pair.split(":") for pair in text.split(","))
            streams = {int(local_rank): int(bits) for local_rank, bits in pairs}
        else:
            streams = dict.fromkeys(range(count), int(text))
        if all(0 <= bits <= _STDOUT | _STDERR for bits in streams.values()):
            return streams
    raise ValueError(
        "names no streams. Use 0, 1 (stdout), 2 (stderr), 3 (both), or 0:1,1:3 by rank"
    )
