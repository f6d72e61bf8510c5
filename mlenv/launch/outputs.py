"""What the flags of `mlenv run` say about each rank's output."""

from __future__ import annotations

import contextlib
import functools
import os
from string import Template

from mlenv.core.parsers import parse_index
from mlenv.errors import ConfigError, warn
from mlenv.launch.flags import Flags
from mlenv.launch.job import Folder, Output

_STREAMS = (1, 2)  # torchrun's bits for stdout and stderr


class Outputs:
    def __init__(self, flags: Flags, count: int) -> None:
        by_rank = functools.partial(_parse_streams, count=count)
        self._teed = flags.parse("tee", by_rank) or {}
        self._redirected = flags.parse("redirects", by_rank) or {}
        self._shown = flags.parse("local-ranks-filter", _parse_ranks) or set(range(count))
        self._has_prefix = bool(flags.get("prefix"))
        self._role = flags.parse("role", str) or "default"
        directory = flags.get("log-dir")
        self._directory = None if directory and directory.text == os.devnull else directory
        if any(self._redirected.values()) and not self._directory:
            warn(f"{flags.get('redirects')} discards that output. Add --log-dir to keep it.")
        if min(self._shown) >= count:
            warn(f"{flags.get('local-ranks-filter')} hides all {count} rank(s). Count from 0.")

    def of(self, local_rank: int, rank: int) -> Output:
        def prefix(stream: int) -> bytes | None:
            is_teed = self._teed.get(local_rank, 0) & stream
            is_redirected = self._redirected.get(local_rank, 0) & stream and not is_teed
            if is_redirected or local_rank not in self._shown:
                return None
            if self._has_prefix or not is_teed:
                return b"[rank %d] " % rank if self._has_prefix else b""
            form = os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE")
            template = Template(form or "[${role_name}${local_rank}]:")
            text = template.safe_substitute(role_name=self._role, rank=rank, local_rank=local_rank)
            return os.fsencode(text)

        return Output(tuple(map(prefix, _STREAMS)), self._create(f"rank-{rank}.log"))

    def variables(self, folder: Folder, rank: int) -> dict[str, str]:
        """Torch's `@record` writes the error file."""
        directory = os.path.abspath(self._directory.text) if self._directory else folder.path
        path = os.path.join(directory, f"rank-{rank}.error.json")
        with contextlib.suppress(OSError):
            os.remove(path)  # an earlier run's
        return {"TORCHELASTIC_ERROR_FILE": path, "ROLE_NAME": self._role}

    def _create(self, name: str) -> str | None:
        if self._directory is None:
            return None
        path = os.path.abspath(os.path.join(self._directory.text, name))
        try:
            os.makedirs(self._directory.text, exist_ok=True)
            open(path, "ab").close()
        except OSError as error:
            raise ConfigError(
                f"{self._directory}: cannot write {path}: {error.strerror}. Name another directory."
            ) from None
        return path


def _parse_ranks(text: str) -> set[int]:
    try:
        return {parse_index(item.strip()) for item in text.split(",")}
    except ValueError:
        raise ValueError("is not a list of local ranks. Write it as 0 or 0,2") from None


def _parse_streams(text: str, count: int) -> dict[int, int]:
    pairs = text.split(",") if ":" in text else [f"{rank}:{text}" for rank in range(count)]
    with contextlib.suppress(ValueError):
        streams = {int(rank): int(bits) for rank, bits in (pair.split(":") for pair in pairs)}
        if set(streams.values()) <= {0, 1, 2, 3}:
            return streams
    raise ValueError(
        "names no streams. Use 0, 1 (stdout), 2 (stderr), 3 (both), or 0:1,1:3 by rank"
    )
