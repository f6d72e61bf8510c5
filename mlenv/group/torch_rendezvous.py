"""Meeting the other ranks as plain torch does, with no roll call but under mlenv's deadline.

Torch's keys name no round, so a rank must not post them twice. A call that has posted them and
runs out of time is therefore left running, and the next `init()` goes on waiting for it.
"""

from __future__ import annotations

import os
import time
import urllib.parse
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from mlenv.fields import INIT_METHOD, RANK, WORLD_SIZE
from mlenv.group.attempt import Attempt, explained, take_suspended
from mlenv.rendezvous import hosting
from mlenv.rendezvous.endpoint import Endpoint
from mlenv.rendezvous.waiting import Deadline, Overdue, wait_for, wait_until
from mlenv.values import Values

_GRACE = 2.0  # torch's store checks its own timeout once a second


class TorchRendezvous:
    def __init__(
        self,
        values: Values,
        endpoint: Endpoint | None,
        timeout: float,
        make_group: Callable[..., None],
        settings: object,
    ) -> None:
        self._rank, self._size = values[RANK].get(), values[WORLD_SIZE].get()
        self._endpoint, self._make_group = endpoint, make_group
        self._url = endpoint.url if endpoint else values[INIT_METHOD].get()
        self._awaited = f"the other ranks at {endpoint or values[INIT_METHOD]}"
        self._settings = self._url, self._rank, self._size, settings
        self._deadline = Deadline(timeout)

    def run(self) -> None:
        attempt, deadline = take_suspended(self._settings), self._deadline
        advice = "Check that every rank has started and has the same settings"
        advice += "" if attempt else _stale_file_hint(self._url)
        with explained(self._rank, deadline, self._awaited, advice, "roll call") as describe:
            while True:
                try:
                    return self._finish(attempt or self._start(describe), describe)
                except dist.DistNetworkError:
                    # Otherwise the master has given up and closed its store, and may try again.
                    if not (self._rank and self._endpoint and deadline.left() > 0):
                        raise
                attempt = None
                time.sleep(0.1)

    def _finish(self, attempt: Attempt, describe: Callable[[], str]) -> None:
        try:
            attempt.wait(self._deadline, describe)
        except Overdue:
            attempt.suspend()
            raise
        except BaseException:
            attempt.abandon()
            raise

    def _start(self, describe: Callable[[], str]) -> Attempt:
        endpoint, deadline = self._endpoint, self._deadline
        cut = hosting.Connections(endpoint.port if endpoint else None).cut
        if endpoint is None:
            return Attempt(lambda: self._make_group(init_method=self._url), cut, self._settings)
        # A TCP store is opened apart, since that wait can be given up without a trace.
        if self._rank:
            wait_until(lambda pause: _is_listening(endpoint, pause), deadline, describe)
        stores = [wait_for(self._open_store, deadline, describe, grace=_GRACE, interrupt=cut)]
        return Attempt(lambda: self._make_group(store=stores.pop()), cut, self._settings)

    def _open_store(self) -> dist.Store:
        time_left = timedelta(seconds=max(self._deadline.left(), 0.5))
        store, _, _ = next(dist.rendezvous(self._url, self._rank, self._size, timeout=time_left))
        return dist.PrefixStore("default_pg", store)  # as `init_process_group` has it


def _is_listening(endpoint: Endpoint, pause: float) -> bool:
    try:
        hosting.probe(endpoint.host, endpoint.port).close()
    except (OSError, UnicodeError):
        time.sleep(pause)
        return False
    return True


def _stale_file_hint(url: str) -> str:
    parts = urllib.parse.urlparse(url)
    if parts.scheme != "file" or not os.path.isfile(parts.path) or not os.path.getsize(parts.path):
        return ""
    return (
        f". {parts.path} was there before this rank came. Unless another rank of this job made it, "
        "it is probably stale, left by a job that was killed: delete it, or use a new path"
    )
