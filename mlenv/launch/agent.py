"""`mlenv run`: meets the other nodes, starts this node's ranks, and restarts them."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import socket
import sys
from collections.abc import Iterator

from mlenv.errors import MlenvError, RendezvousError, warn
from mlenv.launch import system, zygote
from mlenv.launch.attempts import Cause, Interrupted, Nodes, RestartCounts, RoundEnd
from mlenv.launch.caller import Launch, launch
from mlenv.launch.flags import BadValue, Flags
from mlenv.launch.job import Layout, LocalJob, Outcome, new_folder, new_run_id
from mlenv.launch.output import Console
from mlenv.launch.placement import Alone, Several
from mlenv.launch.plan import Plan
from mlenv.launch.supervisor import FAILING


def run(flags: Flags, command: list[str]) -> int:
    system.occupy_standard_descriptors()
    console = Console()
    try:
        plan = Plan(flags, command)
        if plan.start_method != "spawn":  # it imports torch while the nodes meet
            zygote.warm_up(plan.environ, plan.preload, fork=plan.start_method == "fork")
        status = _Agent(plan, console).run()
    except MlenvError as error:
        console.say(str(error))
        status = 2 if isinstance(error, BadValue) else 1
    except BrokenPipeError:
        status = 128 + getattr(signal, "SIGPIPE", 13)
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    if "mlenv.launch.nodes" in sys.modules:
        # A thread may still wait for a lost store, and would abort the interpreter's exit.
        zygote.end_all()
        os._exit(status)
    return status


class _Agent:
    def __init__(self, plan: Plan, console: Console) -> None:
        self._plan, self._console = plan, console
        self._running: Launch | None = None
        self._ending = 0  # the signal that ends the job
        self._signals: list[int] = []  # since the ranks last started, or were about to
        self._unsent: list[int] = []

    def run(self) -> int:
        self._handle_signals()
        placement = self._plan.placement
        with _reserve_port(placement.port if isinstance(placement, Alone) else 0) as port:
            nodes = (
                _OneNode(placement, self._plan, port)
                if isinstance(placement, Alone)
                else self._join(placement, port)
            )
            try:
                return self._run_rounds(nodes)
            except Interrupted:
                return 128 + self._ending
            finally:
                for number in system.PASSED_ON:  # a late one must not replace the ranks' status
                    signal.signal(number, signal.SIG_IGN)
                nodes.leave(system.signal_name(self._ending) if self._ending else "")

    def _join(self, placement: Several, port: int) -> Nodes:
        # For this process only. Torch would print a stack for a connection that is lost, and keep
        # a store for the ranks, in which an earlier round's keys stay.
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        from mlenv.launch.nodes import SeveralNodes

        return SeveralNodes(placement, self._plan.count, port, lambda: bool(self._ending))

    def _run_rounds(self, nodes: Nodes) -> int:
        layout, counts = nodes.meet(RestartCounts(0, 0, self._plan.max_restarts))
        while True:
            end = nodes.conclude(self._run_ranks(nodes, layout, counts))
            cause, failures = end.cause, counts.failures + bool(end.cause)
            if self._ending or end.is_final or failures > counts.budget or not end.needs_restart:
                if cause is None:
                    return 128 + self._ending if end.was_cut_short else self._console.status
                spent = "no restart is left: " if failures > counts.budget > 0 else ""
                self._console.say(spent + cause.text + cause.details)
                return cause.status
            if cause:
                restart = f"restart {failures} of {counts.budget}"
                self._console.say(f"{restart}: {cause.text}{cause.details}")
            else:
                self._console.say("restarting the ranks, since another node has come.")
            try:
                layout, counts = nodes.meet(
                    RestartCounts(counts.restarts + 1, failures, counts.budget)
                )
            except RendezvousError as error:
                self._console.say(f"cannot restart. {error}")
                return cause.status if cause else 1

    def _run_ranks(self, nodes: Nodes, layout: Layout, counts: RestartCounts) -> RoundEnd:
        # A warning that time runs out is as true for these ranks as for those that failed.
        held, self._signals, self._unsent = tuple(set(self._signals)), [], []
        if self._ending:
            raise Interrupted
        has_input = layout.node_rank == 0 or os.isatty(0)
        with new_folder() as folder:
            job = self._plan.job(layout, counts, folder, held)
            with launch(folder, job, stdin=0 if has_input else -1) as running:
                self._running = running
                self._pass_on()  # what has come meanwhile
                with nodes.watch(functools.partial(folder.has, FAILING), running.end_the_ranks):
                    outcome = running.wait(
                        *(functools.partial(self._console.write, n) for n in (1, 2))
                    )
                self._running = None
        if outcome.failures and (number := -outcome.failures[0].status) in self._signals:
            self._ending = self._ending or number  # the ranks have no handler for it
        return RoundEnd(_cause(outcome, job, layout), was_cut_short=bool(outcome.unfinished))

    def _handle_signals(self) -> None:
        for number in system.PASSED_ON:
            if not system.stays_ignored(number):
                signal.signal(number, self._on_signal)
        if system.IS_POSIX and not system.stays_ignored(signal.SIGTSTP):
            signal.signal(signal.SIGTSTP, self._suspend)

    def _on_signal(self, number: int, _: object) -> None:
        self._console.is_signalled = True
        if number in system.ENDING:
            self._ending, self._console.is_ending = self._ending or number, True
        self._signals.append(number)
        self._pass_on(number)

    def _suspend(self, number: int, _: object) -> None:
        self._pass_on(number)
        os.kill(os.getpid(), signal.SIGSTOP)
        self._pass_on(signal.SIGCONT)

    def _pass_on(self, *numbers: int) -> None:
        self._unsent += numbers
        with contextlib.suppress(IndexError):  # not asked before, since a handler may cut in
            while self._running:
                self._running.pass_on(self._unsent.pop(0))


def _cause(outcome: Outcome, job: LocalJob, layout: Layout) -> Cause | None:
    if not outcome.failures:
        return None
    first = outcome.failures[0]
    place = f" on {socket.gethostname()}" * (len(layout.sizes) > 1)
    is_hidden = job.ranks[first.index].prefixes[1] is None
    return Cause(
        "stall" if first.stall else "echo" if first.is_consequence else "failure",
        first.time,
        first.status if first.status > 0 else 128 - first.status,
        first.stall or f"rank {layout.ranks[first.index]}{place} {first.ending()}",
        f"\n{first.traceback}".rstrip() if is_hidden else "",
    )


class _OneNode:
    def __init__(self, placement: Alone, plan: Plan, port: int) -> None:
        self._layout = Layout(
            [plan.count], 0, placement.host, port, placement.run_id or new_run_id()
        )

    def meet(self, counts: RestartCounts) -> tuple[Layout, RestartCounts]:
        return self._layout, counts

    def watch(self, is_failing: object, end_the_ranks: object) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def conclude(self, own: RoundEnd) -> RoundEnd:
        return own

    def leave(self, signal_name: str) -> None:
        pass


@contextlib.contextmanager
def _reserve_port(preferred: int) -> Iterator[int]:
    """Bind without listening: torch's store may still bind there, but nobody is given the port."""
    with socket.socket() as holder, contextlib.ExitStack() as stack:
        try:
            if preferred and sys.platform == "linux":
                # The option passes over a last job's connections in TIME_WAIT, but also over
                # another `mlenv run`'s reservation. This name tells of that.
                stack.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0mlenv-port-{preferred}")
                holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("", preferred))
        except OSError:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
            holder.bind(("", 0))
            instead = holder.getsockname()[1]
            warn(f"MASTER_PORT={preferred} is not free, so the ranks meet at {instead}.")
        port = holder.getsockname()[1]
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if sys.platform != "linux":
            holder.close()  # elsewhere the second bind would fail
        yield port
