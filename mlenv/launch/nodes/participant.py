"""The one thread that talks to the nodes' store: it follows the log, and appends what is due.

Torch's calls can ignore timeouts and signals. So the agent makes none itself, and can always stop
waiting for this thread.
"""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable

import torch.distributed as dist

from mlenv.core.log import debug
from mlenv.core.threads import start_thread
from mlenv.errors import MlenvError, RendezvousError
from mlenv.launch.launcher_signals import LauncherSignals
from mlenv.launch.nodes import events, releases
from mlenv.launch.nodes.event_log import EventLog
from mlenv.launch.nodes.events import JobEvent, NodeProfile
from mlenv.launch.nodes.heartbeats import Heartbeats, is_dead
from mlenv.launch.nodes.job_state import JobPhase, JobState
from mlenv.launch.nodes.meeting import Meeting
from mlenv.launch.nodes.node_store import NodeStore
from mlenv.launch.nodes.one_job import check_ids
from mlenv.launch.placement import Several
from mlenv.launch.processes import system

_SHORTEST_PAUSE = 0.02
_LONGEST_PAUSE = 1.0
_IDLE_PAUSE = 0.1  # where nothing is about to happen
_TIME_TO_CLOSE_SOCKETS = 0.5  # for a process that dies


class Participant:
    """This node's part in the log. The agent posts events to it, and reads its `state`."""

    # Set once the store is reached.
    _keys: dist.Store  # this job's
    _log: EventLog
    _heartbeats: Heartbeats

    def __init__(
        self,
        node_id: str,
        placement: Several,
        store: NodeStore,
        meeting: Meeting,
        signals: LauncherSignals,
        describe_self: Callable[[], NodeProfile],
    ) -> None:
        self._id = node_id
        self._placement = placement
        self._store = store
        self._meeting = meeting
        self._signals = signals
        self._describe_self = describe_self
        self._outbox: queue.SimpleQueue[JobEvent] = queue.SimpleQueue()
        self._names: dict[str, str] = {}  # by id, for the debug log
        self._next_probe: dict[str, float] = {}
        self.pause = _pause_between_steps(placement.max_nodes)

        # What the agent reads. It holds the lock to look at the state.
        self.lock = threading.Lock()
        self.state = JobState()
        self.steps = 0  # stands still while the store does not answer
        self.is_connected = False
        self.has_left = False
        self.silent_members: list[str] = []  # once this node's own ranks have ended
        self.error: MlenvError | None = None  # which has ended the thread

        # What the agent sets. A node that was taken for lost may join again only without ranks.
        self.may_join = True

    def start(self) -> None:
        start_thread("nodes", self._run, "this node has left the others", self._on_fault)

    def post(self, event: JobEvent) -> None:
        self._outbox.put(event)

    def _run(self) -> None:
        system.hold_signals(True)  # torch 2.4 fails if one comes while it connects
        try:
            self._connect()
            while self._store.is_host or not self.has_left:  # a host waits for the others to leave
                self._step()
                self.steps += 1
        except MlenvError as error:
            self.error = error
        except (RuntimeError, OSError) as error:  # torch's
            self._on_store_gone(str(error).partition("\n")[0] or repr(error))

    def _on_fault(self) -> None:
        self.error = RendezvousError("This node can no longer follow the others.")

    def _apply(self, event: JobEvent) -> None:
        if isinstance(event, events.Joined):
            self._names[event.profile.id] = event.profile.name
        debug("event: %s", events.describe(event, self._names))
        with self.lock:
            self.state.apply(event)

    def _connect(self) -> None:
        while not self._try_to_open_log():
            self.steps += 1
            time.sleep(_IDLE_PAUSE)
        self._heartbeats = Heartbeats(self._keys, self._id, self._placement.keep_alive)
        self._heartbeats.beat()  # the others read this key as soon as the node has joined
        self.is_connected = True

    def _try_to_open_log(self) -> bool:
        place = self._placement
        name = place.run_id or "none"
        client = self._store.try_to_connect()
        if client is None:
            return False
        if place.is_c10d and place.number is not None:  # others may share an endpoint
            check_ids([client.compare_set("mlenv/id", "", name).decode(), name])
        self._keys = dist.PrefixStore(f"mlenv/job/{name if place.is_c10d else ''}", client)
        releases.check_own_release(self._keys)
        with self.lock:
            self.state = JobState()
        self._log = EventLog(self._keys, self._apply)
        self._log.catch_up()
        if self.state.why_closed and not place.is_elastic:
            self._outwait_earlier_job()
            return False
        return True

    def _outwait_earlier_job(self) -> None:
        """Wait until the store has gone. This node is early for the next job at the same place."""
        self._store.problem = "only an earlier job, which takes no more nodes"
        while self._does_store_exist():
            self.steps += 1
            time.sleep(_IDLE_PAUSE)

    def _does_store_exist(self) -> bool:
        if self._placement.file:
            return os.path.exists(self._placement.file)
        try:
            return self._keys.check(["release"])
        except RuntimeError:
            return False

    def _step(self) -> None:
        own = self._wait_for_own_event()
        self._log.catch_up()
        while event := self._due_event():  # first, so that a signal comes before what it has caused
            self._log.append_if_current(event)
        if isinstance(own, events.Left):
            self._leave(own)
            return  # one more call could write to a file that is removed
        if own:
            self._log.append(own)
        if self._heartbeats.is_due():
            self._heartbeats.beat()
            self._look_for_lost_nodes()
        if not (self.state.run_id or self.state.why_closed):
            releases.check_newcomers(self._keys)

    def _wait_for_own_event(self) -> JobEvent | None:
        """Pause until the agent posts an event, or until it is time to look at the log again."""
        pause = self.pause
        if self.state.phase is JobPhase.RUNNING:
            pause = max(pause, _IDLE_PAUSE)
        try:
            return self._outbox.get(timeout=min(pause, self._heartbeats.interval))
        except queue.Empty:
            return None

    def _due_event(self) -> JobEvent | None:
        me = self.state.nodes.get(self._id)
        if me is None:
            is_wanted = self.may_join and not (self._signals.ending or self.state.why_closed)
            return events.Joined(self._describe_self()) if is_wanted else None
        if self._signals.ending and not me.is_signalled:
            return events.Signalled(self._id, self._signals.ending[0])
        return self._meeting.due_event(self.state, me)

    def _leave(self, event: events.Left) -> None:
        self._log.append(event)
        if self._placement.file and not self.state.nodes:
            with contextlib.suppress(FileNotFoundError):
                os.remove(self._placement.file)
        self.has_left = True

    def _look_for_lost_nodes(self) -> None:
        for node_id in self._heartbeats.find_silent(self._nodes_after_this()):
            loss = self._loss_of(node_id)
            if loss and not self._log.append_if_current(loss):
                break
        attempt = self.state.running_attempt()
        if attempt and self._id in attempt.reports:
            self.silent_members = self._heartbeats.find_silent(attempt.running())

    def _nodes_after_this(self) -> list[str]:
        """Return the other nodes as a ring, from the one that came after this."""
        nodes = list(self.state.nodes)
        if self._id not in nodes:
            return nodes
        own = nodes.index(self._id)
        return nodes[own + 1 :] + nodes[:own]

    def _loss_of(self, silent: str) -> events.Lost | None:
        """Return the event that gives up a silent node, unless its ranks may still be of use."""
        attempt = self.state.running_attempt()
        if attempt is None or not attempt.is_running(silent):
            return events.Lost(silent)
        must_end = attempt.must_end(silent)
        if not must_end and time.monotonic() < self._next_probe.get(silent, 0):
            return None
        has_died = is_dead(attempt.members[silent], seconds=self._heartbeats.interval)
        if has_died or must_end:
            return events.Lost(silent, has_died, self._heartbeats.silent_since(silent))
        self._next_probe[silent] = time.monotonic() + self._placement.keep_alive
        return None

    def _on_store_gone(self, finding: str) -> None:
        """Note, on this node alone, what the log can no longer tell."""
        why = self.state.why_closed or self._store.why_gone(finding)
        attempt = self.state.running_attempt()
        server = attempt.running_store_node() if attempt else None
        if server:
            time.sleep(_TIME_TO_CLOSE_SOCKETS)
            if self._store.is_dead():  # so its ranks are dead, and ours wait in vain
                self._apply(events.Closed(why))
                self._apply(events.Lost(server, is_dead=True))
        self.error = RendezvousError(why)


def _pause_between_steps(nodes: int) -> float:
    """Return a pause at which all nodes together ask the store about 1,000 times a second."""
    return min(max(_SHORTEST_PAUSE, nodes / 1000), _LONGEST_PAUSE)
