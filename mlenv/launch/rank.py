"""The life of a rank's process, around the work that it was started for."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import gc
import os
import signal
import sys
import time
import traceback
from typing import NoReturn

from mlenv.core.torch_errors import is_broken_connection
from mlenv.launch import preloading, system
from mlenv.launch.exiting import exit_rank
from mlenv.launch.job import Failure, Folder, Job, Work
from mlenv.registry.state import state
from mlenv.runtime.stop_requests import requests

_OUR_CODE = (os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen runpy>")


def main(directory: str, index: int, listener: int) -> NoReturn:
    """Where a fresh interpreter begins."""
    folder = Folder(directory)
    job = folder.get("job")
    state.start_afresh({}, job.import_directory)
    for stream in (sys.stdout, sys.stderr):
        encoding = "utf-8" if job.is_function else None
        stream.reconfigure(line_buffering=True, encoding=encoding, errors=stream.errors)  # type: ignore[union-attr]
    status = _live(folder, job, index, listener, None)
    exit_rank(status, join_threads=not (status and job.is_function), copies_user=False)


def after_fork(
    folder: Folder,
    job: Job,
    index: int,
    standard: tuple[int, int, int],
    listener: int,
    work: Work | None,
) -> NoReturn:
    """Make a forked process look like one that has just started."""
    _replace_streams(standard, "utf-8" if job.is_function else None)
    state.forget_parent()
    requests.forget()
    state.start_afresh(dict.fromkeys(os.environ) | job.environs[index], job.import_directory)
    signal.set_wakeup_fd(-1)
    for number in (*system.PASSED_ON, signal.SIGTSTP):
        default = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
        if not system.stays_ignored(number):
            signal.signal(number, default)
    _reseed()
    if job.start_method == "fork" and "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)  # OpenMP's threads did not come along
    if not job.is_function and job.output(index).prefixes[1] is not None:
        preloading.report_late_variables(functools.partial(_say_once, folder))
    gc.enable()
    status = _live(folder, job, index, listener, work)
    copies_user = job.is_function and job.start_method == "fork"
    exit_rank(status, join_threads=not (status and job.is_function), copies_user=copies_user)


def _say_once(folder: Folder, topic: str, message: str) -> None:
    if folder.is_first(f"said-{topic}"):
        print(message, file=sys.stderr)


_replaced_streams: list[object] = []  # kept, or they would flush the parent's output again


def _replace_streams(standard: tuple[int, int, int], encoding: str | None) -> None:
    old = (sys.__stdin__, sys.__stdout__, sys.__stderr__)
    _replaced_streams.extend([*old, sys.stdin, sys.stdout, sys.stderr])
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        os.dup2(standard[number], number)
        stream = open(  # noqa: SIM115
            number,
            "w" if number else "r",
            buffering=1,
            encoding=encoding or getattr(old[number], "encoding", None),
            errors=getattr(old[number], "errors", None),
            closefd=False,
        )
        stream.buffer.raw.name = f"<{name}>"  # type: ignore[attr-defined]
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    system.close_all(descriptor for descriptor in set(standard) if descriptor > 2)


def _reseed() -> None:
    """`random` does this by itself after a fork."""
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()


def _live(folder: Folder, job: Job, index: int, listener: int, work: Work | None) -> int:
    system.die_with_parent()
    if job.is_function:
        stack = os.open(folder.file("stack", index), os.O_WRONLY | os.O_CREAT)
        faulthandler.enable(stack)
        if system.STACK_SIGNAL:
            faulthandler.register(system.STACK_SIGNAL, stack)
    pid = os.getpid()
    try:
        os.chdir(job.working_directory)
        sys.path[:], sys.argv[:] = job.path, job.argv
        system.hold_signals(False)
        (work or folder.get("work"))(folder, index, listener)
    except BaseException as error:
        status = _status(error)
        if status and os.getpid() == pid:  # a child that the script forked ends here too
            note_failure(folder, index, error, with_exception=job.is_function)
        if not (job.is_function and folder.has("failure", index)):
            _print(error)
        return status
    return 0


def _status(error: BaseException) -> int:
    if isinstance(error, SystemExit):
        return error.code % 256 if isinstance(error.code, int) else int(error.code is not None)
    return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1


def _without_our_frames(error: BaseException) -> BaseException:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_OUR_CODE):
        frames = frames.tb_next
    return error.with_traceback(frames)


def _print(error: BaseException) -> None:
    if not isinstance(error, SystemExit):
        sys.last_value = _without_our_frames(error)  # tells exit handlers that this is a failure
        sys.excepthook(type(error), error, error.__traceback__)
    elif not isinstance(error.code, int | None):
        print(error.code, file=sys.stderr)


def note_failure(folder: Folder, index: int, error: BaseException, *, with_exception: bool) -> None:
    """Work that closes its connections on the way out calls this first, to be seen as the cause."""
    if folder.has("failure", index):
        return
    failure = Failure(index, time.time(), _status(error))
    if not isinstance(error, SystemExit) or not isinstance(error.code, int):
        # A syntax error's text begins with the indented source.
        failure.summary = next(t for t in traceback.format_exception_only(error) if t[0] != " ")
        failure.traceback = "".join(traceback.format_exception(_without_our_frames(error)))
    failure.is_echo = is_broken_connection(error)
    if with_exception:
        import cloudpickle

        with contextlib.suppress(Exception):
            failure.exception = cloudpickle.dumps(error)
    with contextlib.suppress(OSError):  # the status tells without it
        folder.put("failure", index, failure)
