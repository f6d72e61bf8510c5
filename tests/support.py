"""Starting real processes, and reading the captures."""

import contextlib
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from collections import defaultdict
from pathlib import Path

TESTS = Path(__file__).parent
ROOT = TESTS.parent
CLUSTER = TESTS / "cluster" / "cluster"
TRAIN = ROOT / "examples" / "train.py"
PROBE = TESTS / "programs" / "probe.py"
PYTHON = sys.executable
# Runs a script as `python` does, but in a process that has torch imported already: see warm/.
WARM_PYTHON = f"/tmp/mlenv-warm-{os.getpid()}/python"
# Its ranks are forked, except in tests with the marker `shipped_default`.
WARM_RUN = f"{WARM_PYTHON} {TESTS / 'warm' / 'mlenv_run.py'}"
DEADLINE = 180
TORCHS_CHATTER = re.compile(
    r"(?m)^.*\[c10d\] The hostname of the client socket cannot.*\n"
    r"|\[Gloo\] Rank .*\n|^.* connected peer ranks is : .*\n"  # two ranks' may be mixed
)
THREAD_FAILURE = re.compile(r"mlenv: the .* has failed \(.*|Exception in thread mlenv.*")

WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
OWN_PORTS = itertools.cycle(range(10_000 + 500 * WORKER, 10_500 + 500 * WORKER))


def free_port():
    """Return a port that stays free. The system could give a random one to another test's job."""
    for port in itertools.islice(OWN_PORTS, 500):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("", port))
            return port
    raise AssertionError("all of this worker's ports are taken")


def capture(name):
    return json.loads((TESTS / "captures" / f"{name}.json").read_text())["processes"]


def captured(name, rank=0, **changes):
    """Return the variables that one rank of a capture saw."""
    process = next(p for p in capture(name) if p["expect"]["rank"] == rank)
    return process["env"] | changes


def script(source, name="program.py"):
    Path(name).write_text(textwrap.dedent(source))
    return str(Path(name).resolve())


def line_of(program, words):
    """Return `name.py:line` for the first line of a program that has these words."""
    lines = Path(program).read_text().splitlines()
    return f"{Path(program).name}:{next(n for n, line in enumerate(lines, 1) if words in line)}"


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def reports(text):
    """Return what probe.py printed, in rank order."""
    found = [
        json.loads(line.partition("REPORT ")[2]) for line in text.splitlines() if "REPORT " in line
    ]
    return sorted(found, key=lambda report: report["rank"])


class Process:
    def __init__(self, command, variables, **options):
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self.popen = subprocess.Popen(
            [str(word) for word in command],
            env=os.environ | {name: str(value) for name, value in variables.items()},
            **{"stdin": subprocess.DEVNULL, "stdout": self._output, "stderr": self._output}
            | options,
            start_new_session=True,
        )

    @property
    def pid(self):
        """The id of the process that runs the program, once it has started."""
        if self.popen.args[0] != WARM_PYTHON:
            return self.popen.pid
        return int(Path(WARM_PYTHON).with_name(f"pid-of-{self.popen.pid}").read_text())

    @property
    def output(self):
        text = os.pread(self._output.fileno(), 1 << 26, 0).decode(errors="replace")
        return TORCHS_CHATTER.sub("", text)

    def wait(self, seconds=DEADLINE):
        try:
            return self.popen.wait(seconds)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {seconds} s:\n{self.output}") from None

    def succeeds(self, seconds=DEADLINE):
        assert self.wait(seconds) == 0, self.output
        return self.output

    def fails(self):
        assert self.wait() != 0, self.output
        return self.output

    def end(self):
        # A launcher gets the chance to end its ranks, which may be in sessions of their own.
        for number in (signal.SIGTERM, signal.SIGKILL):
            if self.popen.poll() is None:
                os.killpg(self.popen.pid, number)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self.popen.wait(5)
        output = self.output
        self._output.close()
        return output


class Processes:
    def __init__(self):
        self._started = []

    def start(self, *command, variables=None, **options):
        self._started.append(Process(command, variables or {}, **options))
        return self._started[-1]

    def python(self, source, **variables):
        return self.start(PYTHON, "-c", textwrap.dedent(source), variables=variables)

    def rank(self, program, rank, world_size, port, *arguments, python=WARM_PYTHON, **variables):
        """Start one rank by hand, with the fewest variables that torch would take."""
        standard = {
            "RANK": rank,
            "WORLD_SIZE": world_size,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
        }
        return self.start(python, program, *arguments, variables=standard | variables)

    def ranks(self, program, size, *arguments, **variables):
        port = free_port()
        return [self.rank(program, r, size, port, *arguments, **variables) for r in range(size)]

    def end_all(self):
        """Return all that the processes have printed."""
        output = "".join([process.end() for process in self._started])
        for note in Path(WARM_PYTHON).parent.glob("pid-of-*"):  # the system reuses its ids
            note.unlink()
        return output


def output_of(processes):
    return "".join(process.output for process in processes)


def assert_trained(output, ranks, launcher):
    first, last = re.search(r"loss ([\d.]+) -> ([\d.]+)", output).groups()
    assert float(last) < float(first)
    assert output.count(f"equal weights on {ranks} rank(s) ({launcher}, gloo)") == 1


def assert_layout(output, hosts):
    """Check every rank's topology against the hosts that the ranks were seen on."""
    found = reports(output)
    assert [(r["rank"], r["host"]) for r in found] == [
        (n, f"node0{h}") for n, h in enumerate(hosts)
    ]
    by_host = defaultdict(list)
    for report in found:
        by_host[report["host"]].append(report)
    for ranks in by_host.values():
        assert sorted(report["local_rank"] for report in ranks) == list(range(len(ranks)))
        assert {(r["local_world_size"], r["num_nodes"]) for r in ranks} == {
            (len(ranks), len(by_host))
        }
    node_ranks = {(report["host"], report["node_rank"]) for report in found}
    assert sorted(node_rank for _, node_rank in node_ranks) == list(range(len(by_host)))
    return found


def restart_requeued(cluster, job, count=1):
    """Slurm would wait two minutes. Within the second, it would refuse the new credential."""
    state = ("squeue", "-h", "-j", job, "-O", "StateCompact,RestartCnt")
    eventually(
        lambda: time.sleep(0.2) or cluster("login", *state).succeeds().split() == ["PD", str(count)]
    )
    time.sleep(2)
    cluster("login", "scontrol", "update", f"job={job}", "StartTime=now").succeeds()
