"""Turns a rank's dump by `faulthandler` into the few lines that say where the user's code is."""

from __future__ import annotations

import itertools
import os
import re
import sysconfig
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlenv.errors import short_path
from mlenv.launch.processes.uncaught import OUR_CODE

_RANKS_START = os.path.join(os.path.dirname(__file__), "rank.py")
_FATAL = "Fatal Python error"
_MOST_FRAMES = 100  # that `faulthandler` dumps of a thread
_TORCH_DISTRIBUTED = os.sep + os.path.join("torch", "distributed", "")
_PYTEST = re.compile(r"[/\\](_pytest|pluggy)[/\\]")
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(x[89a-f][0-9a-f]|u[0-9a-f]{4}|U[0-9a-f]{8})")  # the dump is ASCII
_NOT_THE_PROJECTS = (OUR_CODE, sysconfig.get_path("stdlib") + os.sep, "<frozen ")


def is_projects_file(path: str) -> bool:
    """Tell whether `path` is the user's own code, and not Python's or an installed package's."""
    return not (path.startswith(_NOT_THE_PROJECTS) or f"-packages{os.sep}" in path)


class DumpedFrame(NamedTuple):
    """One line of a dump."""

    file: str
    line: int
    function: str

    @property
    def is_ours(self) -> bool:
        return self.file.startswith(OUR_CODE)

    @property
    def is_runners(self) -> bool:
        """Tell whether it is ours or pytest's, which lead up to a rank's function or test."""
        return self.is_ours or bool(_PYTEST.search(self.file))


Frames = tuple[DumpedFrame, ...]  # the innermost comes last


@dataclass(frozen=True)
class RankStack:
    """The stack of a rank's function, and of each other thread that runs the user's code."""

    main: Frames
    others: tuple[Frames, ...]

    @classmethod
    def parse(cls, dump: str) -> RankStack:
        main: Frames = ()
        others = []
        for thread in dump.split("\n\n"):
            frames = _frames_in(thread)
            if frames and (_starts_in(frames) or _is_cut_off(frames)):
                main = _shortened(frames)
            elif any(is_projects_file(frame.file) for frame in frames):
                others.append(_shortened(frames))
        return cls(main, tuple(dict.fromkeys(others)))  # a pool's threads are shown once

    @property
    def is_waiting(self) -> bool:
        """Tell whether it stands in a call that other ranks may be holding up."""
        if not self.main:
            return False
        innermost = self.main[-1]
        return innermost.is_ours or _TORCH_DISTRIBUTED in innermost.file

    def place(self) -> str:
        """Return the innermost line of the user's, or failing that of anybody's."""
        own = [frame for frame in self.main if is_projects_file(frame.file)]
        file, line, function = (own or self.main)[-1]
        return f"{short_path(file)}:{line} in {function}"

    def text(self) -> str:
        threads = [_formatted(frames) for frames in (self.main, *self.others)]
        return "In another thread:\n".join(threads).rstrip()


def crash_in(dump: str) -> str:
    """Return the part of a rank's file that its last fatal signal has added, if there was one."""
    _, start, rest = dump.rpartition(_FATAL)
    return (start + rest).partition("\n\nExtension modules:")[0] if start else ""


def place_in(dump: str) -> str:
    """Return the user's line in the thread that got the signal, or else in the main one."""
    threads = dump.split("\n\n")
    current = [thread for thread in threads if "Current thread" in thread]
    for thread in (*current, *reversed(threads)):  # the main thread comes last
        if frames := _frames_in(thread):
            return RankStack(frames, ()).place().removesuffix(" in <module>")
    return ""


def without_thread_ids(dump: str) -> str:
    return re.sub(r"0x[0-9a-f]+|pid \d+", "", dump)


def _frames_in(thread: str) -> Frames:
    found = reversed(_FRAME.findall(thread))
    return tuple(
        DumpedFrame(_unescaped(file), int(line), _unescaped(function))
        for file, line, function in found
    )


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda escape: chr(int(escape[1][1:], 16)), text)


def _starts_in(frames: Frames) -> list[int]:
    """Return the positions of the frames that start a rank. A rank may have spawned this one."""
    return [index for index, frame in enumerate(frames) if frame.file == _RANKS_START]


def _is_cut_off(frames: Frames) -> bool:
    """Tell whether the stack is so deep that the dump lacks its start."""
    return len(frames) >= _MOST_FRAMES and os.path.basename(frames[0].file) != "threading.py"


def _shortened(frames: Frames) -> Frames:
    """Return the frames that tell a user something."""
    return _without_mlenvs_inside(_without_start(frames))


def _without_start(frames: Frames) -> Frames:
    """Leave out the frames that started the function. If it has not begun, one frame stays."""
    last_start = max(_starts_in(frames), default=0)
    rest = tuple(itertools.dropwhile(lambda frame: frame.is_runners, frames[last_start:]))
    return rest or frames[-1:]


def _without_mlenvs_inside(frames: Frames) -> Frames:
    """End the stack at the call of mlenv that the user's innermost line leads to, if it does."""
    own = [index for index, frame in enumerate(frames) if is_projects_file(frame.file)]
    for index in range(max(own, default=0), len(frames)):
        if frames[index].is_ours:
            return frames[: index + 1]
    return frames


def _formatted(frames: Sequence[DumpedFrame]) -> str:
    if len(frames) > 1 and frames[-1].is_ours:
        frames = frames[:-1]  # the line before it shows the call
    return "".join(traceback.format_list([(*frame, None) for frame in frames]))
