"""Meeting without a roll call: under `MLENV_ROLL_CALL=0`, or with an init method such as a file."""

from __future__ import annotations

import os
import time
import urllib.parse
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from mlenv.core.fields import INIT_METHOD, RANK, WORLD_SIZE
from mlenv.core.log import debug
from mlenv.core.values import Values
from mlenv.core.waiting import Overdue, wait_for, wait_until
from mlenv.rendezvous import hosting
from mlenv.rendezvous.deadline import MeetingDeadline
from mlenv.rendezvous.endpoint import Endpoint
from mlenv.rendezvous.group_call import GroupCall, explained, take_suspended

_GRACE = 2.0  # torch's store checks its own timeout once a second


class TorchRendezvous:
    """Meets the other ranks as plain torch does, with no roll call but under mlenv's deadline.

    Torch's keys are the same for each `init()`, so a rank must not post them twice. A call that has
    posted them and runs out of time is therefore suspended, and the next `init()` goes on with it,
    if that has the same `settings`.
    """

    def __init__(
        self,
        values: Values,
        endpoint: Endpoint | None,
        timeout: float,
        make_group: Callable[[dist.Store | str], None],
        settings: object,
    ) -> None:
        self._rank = values[RANK].get()
        self._size = values[WORLD_SIZE].get()
        self._endpoint = endpoint
        self._make_group = make_group
        self._url = endpoint.url if endpoint else values[INIT_METHOD].get()
        self._awaited = f"the other ranks at {endpoint or values[INIT_METHOD]}"
        self._settings = (self._url, self._rank, self._size, settings)
        self._deadline = MeetingDeadline(timeout)

    def run(self) -> None:
        """Make the default group, or raise `RendezvousError`."""
        call = take_suspended(self._settings)
        advice = "Check that every rank has started and has the same settings"
        if call is None:
            advice += _stale_file_hint(self._url)
        with explained(self._rank, self._deadline, self._awaited, advice, "roll call") as describe:
            while True:
                try:
                    return self._finish(call or self._start(describe), describe)
                except dist.DistNetworkError:
                    if self._rank == 0 or self._endpoint is None or self._deadline.left() <= 0:
                        raise
                # The master has given up and closed its store, and may try again.
                debug("rank %d has lost the store, and tries again", self._rank)
                call = None
                time.sleep(0.1)

    def _finish(self, call: GroupCall, describe: Callable[[], str]) -> None:
        try:
            call.wait(self._deadline, describe)
        except Overdue:
            call.suspend()
            raise
        except BaseException:
            call.abandon()
            raise

    def _start(self, describe: Callable[[], str]) -> GroupCall:
        endpoint = self._endpoint
        deadline = self._deadline
        cut = hosting.Connections(endpoint.port if endpoint else None).cut
        if endpoint is None:
            return GroupCall(lambda: self._make_group(self._url), cut, self._settings)
        # A TCP store is opened apart, since that wait can be given up without a trace.
        if self._rank > 0:
            wait_until(lambda pause: _is_listening(endpoint, pause), deadline, describe)
        # In a list, so that the thread can take the only reference: the store holds the port.
        stores = [wait_for(self._open_store, deadline, describe, grace=_GRACE, interrupt=cut)]
        return GroupCall(lambda: self._make_group(stores.pop()), cut, self._settings)

    def _open_store(self) -> dist.Store:
        time_left = timedelta(seconds=max(self._deadline.left(), 1))  # older torch rounds down
        store, _, _ = next(dist.rendezvous(self._url, self._rank, self._size, timeout=time_left))
        return dist.PrefixStore("default_pg", store)  # as `init_process_group` has it


def _is_listening(endpoint: Endpoint, pause: float) -> bool:
    if hosting.is_listening(endpoint.host, endpoint.port):
        return True
    time.sleep(pause)
    return False


def _stale_file_hint(url: str) -> str:
    parts = urllib.parse.urlparse(url)
    if parts.scheme != "file" or not os.path.isfile(parts.path) or not os.path.getsize(parts.path):
        return ""
    return (
        f". {parts.path} was there before this rank came. Unless another rank of this job made it, "
        "it is probably stale, left by a job that was killed: delete it, or use a new path"
    )
