"""Makes a `ThreadPoolExecutor` work in a fork, by names that are private in CPython 3.10 to 3.15.

The copy of a pool counts on idle threads that have stayed behind, so its tasks would never run.
Torch's compiler has such a pool.
"""

from __future__ import annotations

import queue
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor


def pools_with_threads() -> set[ThreadPoolExecutor]:
    """Find them by their threads, each of which is started with a weak reference to its pool."""
    arguments = (each for thread in threading.enumerate() for each in getattr(thread, "_args", ()))
    referents = (each() for each in arguments if isinstance(each, weakref.ref))
    return {each for each in referents if isinstance(each, ThreadPoolExecutor)}


def forget_threads(pool: ThreadPoolExecutor) -> None:
    """Have the copy start threads of its own. The tasks that it holds are left to the original."""
    pool._threads = set()
    pool._idle_semaphore = threading.Semaphore(0)
    pool._work_queue = queue.SimpleQueue()
