"""Tells another thread whether the main thread has run any Python.

The problem: a loop that spends nearly all its time in one call, such as `work.wait()`, is at the
same instruction whenever the watch looks. It must not be taken for one wait that never ends.

What does not work: the thread's CPU time also grows while it spins in a wait for the GPU. A tracer
slows the program, and a signal interrupts its system calls and needs a handler, which
`torch.compile` and debuggers would see.

The solution: the interpreter runs a "pending call" in the main thread, between two instructions.
Ours is the C function that empties a set. So the set is empty if and only if the thread has run.
"""

from __future__ import annotations

import ctypes

_marks: set[bool] = set()  # not empty while the main thread has yet to take up the call


def has_main_thread_run() -> bool:
    """Tell whether it has since the last call. The first call says yes."""
    if _marks:
        return False
    _marks.add(True)
    is_refused = ctypes.pythonapi.Py_AddPendingCall(
        ctypes.pythonapi.PySet_Clear, ctypes.py_object(_marks)
    )
    if is_refused:  # the queue is full
        _marks.clear()
    return True
