"""Measures mlenv against its peers, and prints the ratios. Run nothing else meanwhile."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

HERE = Path(__file__).resolve().parent
PYTHON = sys.executable
DEADLINE = 600
PRELOAD = "--preload=torch"
Command = tuple[str, ...]


def mlenv_run(ranks: int, *flags: str) -> Command:
    return (PYTHON, "-m", "mlenv", "run", f"-n{ranks}", *flags)


def torchrun(ranks: int) -> Command:
    return (PYTHON, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}")


def output_of(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=DEADLINE)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr}")
    return done.stdout


def medians(ours: Callable[[], float], peer: Callable[[], float], runs: int) -> list[float]:
    """Take turns, so that a slow spell of the machine hits both."""
    pairs = [(ours(), peer()) for _ in range(runs)]
    return [statistics.median(column) for column in zip(*pairs, strict=True)]


def row(what: str, ours: float, peer: float, unit: str, most: float, slack: float = 0) -> None:
    ratio = f"1/{peer / ours:.1f}" if ours < peer / 1.5 else f"{ours / peer:.2f}"
    target = f"1/{1 / most:g}" if most < 1 else f"{most:g}"
    if slack:
        target += f" + {slack:g} {unit}"
    verdict = "met" if ours <= most * peer + slack else "MISSED"
    cells = (what, f"{ours:.4g} {unit}", f"{peer:.4g} {unit}", ratio, target, verdict)
    print(f"| {' | '.join(cells)} |", flush=True)


def milliseconds_inside(code: str) -> float:
    timed = f"import time; start = time.perf_counter(); {code}; print(time.perf_counter() - start)"
    return 1000 * float(output_of(PYTHON, "-c", timed))


def importing() -> None:
    times = medians(
        lambda: milliseconds_inside("from mlenv import env; env.get_rank()"),
        lambda: milliseconds_inside("import torch.distributed"),
        runs=9,
    )
    row("import and first `get_rank()` / `import torch.distributed`", *times, "ms", 1 / 50)


def getters() -> None:
    found = json.loads(output_of(PYTHON, HERE / "getters.py"))
    for call, times in found["fast"].items():
        row(f"`{call}` after `init()` / torch's `get_rank()`", *times, "ns", 1 / 2)
    for case, times in found["others"].items():
        row(f"{case} / `os.environ`", *times, "ns", 2)
    for count, times in found["many"].items():
        row(f"{count} declared variables beside {count} keys / python-dotenv", *times, "ms", 3)
    print(
        f"| calls of mlenv's functions in the first `get_rank()` | {found['calls']} | | | 500 | |"
    )
    print(f"| graphs for a function that calls getters | {found['graphs']} | | | 1 | |")


def init() -> None:
    typical, best = json.loads(output_of(*mlenv_run(8, PRELOAD), HERE / "init.py"))
    row(
        "`init()` on 8 ranks / `init_process_group`, the median round",
        *typical,
        "ms",
        1.25,
        slack=50,
    )
    row("the same, the fastest round of each", *best, "ms", 1.25, slack=50)


def roll_call() -> None:
    times = medians(
        lambda: float(output_of(PYTHON, HERE / "roll_call.py", 10_000)),
        lambda: float(output_of(PYTHON, HERE / "roll_call.py", 1_000)),
        runs=5,
    )
    row("roll call of 10,000 simulated ranks / of 1,000", *times, "s", 12)


def start_to_step(launcher: Command) -> float:
    start = time.time()
    return float(output_of(*launcher, HERE / "train_step.py", "--clock")) - start


def crash_to_step(launcher: Command) -> float:
    # Without this, torchrun's new ranks dial the ports of the dead ones.
    variables = ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"] if "mlenv" not in launcher else []
    command = ("env", *variables, *launcher, "--max-restarts=1", HERE / "crashing.py")
    crash, step = map(float, output_of(*command).split())
    return step - crash


def memory(launcher: Command) -> float:
    return float(output_of(*launcher, HERE / "train_step.py", "--pss"))


def compare(
    measure: Callable[[Command], float], ours: Command, peer: Command, runs: int
) -> list[float]:
    return medians(lambda: measure(ours), lambda: measure(peer), runs)


def starting() -> None:
    variables = ("RANK=0", "WORLD_SIZE=1", "MASTER_ADDR=127.0.0.1", "MASTER_PORT=0")
    times = compare(start_to_step, mlenv_run(1), ("env", *variables, PYTHON), runs=9)
    row("`mlenv run -n 1` / `python`, to the first step of DDP", *times, "s", 1, slack=0.3)
    for ranks, runs, most in ((1, 9, 1 / 1.4), (2, 5, 1), (8, 3, 1)):
        times = compare(start_to_step, mlenv_run(ranks), torchrun(ranks), runs)
        row(f"`mlenv run -n {ranks}` / `torchrun`, to the first step", *times, "s", most)
    times = json.loads(output_of(PYTHON, HERE / "hook.py"))
    row("a rank's Python up to torch's import, with the hook / without", *times, "ms", 1, slack=60)


def restarting() -> None:
    for ranks, runs in ((2, 5), (8, 3)):
        times = compare(crash_to_step, mlenv_run(ranks), torchrun(ranks), runs)
        row(f"`mlenv run -n {ranks}` / `torchrun`, from a crash to the next step", *times, "s", 1)


def preloading() -> None:
    launchers = (mlenv_run(8, PRELOAD), torchrun(8))
    times = compare(start_to_step, *launchers, runs=3)
    row("`mlenv run -n 8 --preload torch` / `torchrun`, to the first step", *times, "s", 1 / 5)
    times = compare(crash_to_step, *launchers, runs=3)
    row("the same, from a crash to the next step", *times, "s", 1 / 8)
    row("the same, summed PSS", *compare(memory, *launchers, runs=1), "MiB", 1 / 4)


def watching(runs: int = 9) -> None:
    watched = mlenv_run(8, PRELOAD)
    times = compare(start_to_step, watched, ("env", "MLENV_WATCH=0", *watched), runs)
    row("a plain script on 8 ranks / with `MLENV_WATCH=0`, to the first step", *times, "s", 1.05)
    times = json.loads(output_of(PYTHON, HERE / "step_time.py"))
    row("the same on 2 ranks, a step of DDP", *times, "ms", 1.01)
    times = json.loads(output_of(PYTHON, HERE / "long_function.py"))
    row("the watch's first look into a function of 10,000 lines / of 1,000", *times, "s", 15)


def hanging(runs: int = 3, limit: int = 5) -> None:
    def hang_to_step(ranks: str, variable: str) -> float:
        command = ("env", f"{variable}={limit}", *mlenv_run(8, PRELOAD, "--max-restarts=1"))
        hang, step = map(float, output_of(*command, HERE / "hanging.py", ranks).split())
        return step - hang

    for ranks, whose, variable in (
        ("one", "one of 8 ranks", "MLENV_STALL_LIMIT"),
        ("early", "one before the group", "MLENV_STALL_LIMIT"),
        ("all", "all", "MLENV_PROGRESS_LIMIT"),
    ):
        seconds = statistics.median(hang_to_step(ranks, variable) for _ in range(runs))
        what = f"from a hang of {whose} to the next step / `{variable}`"
        row(what, seconds, limit, "s", 1, slack=3)


def connections(runs: int = 3) -> None:
    def costs(size: int) -> dict[str, list[float]]:
        return json.loads(output_of(PYTHON, HERE / "connections.py", size))

    turns = [(costs(2000), costs(200)) for _ in range(runs)]
    for part in turns[0][0]:
        times = [
            statistics.median(1000 * found[part][0] for found in column)
            for column in zip(*turns, strict=True)
        ]
        row(f"{part}, 2,000 connections to one coordinator / 200", *times, "ms", 12)


def running_job() -> None:
    recorder = ("env", "TORCH_FR_BUFFER_SIZE=20000")  # which the job fills first
    found = json.loads(output_of(*recorder, *mlenv_run(2), HERE / "running_job.py"))
    for case in ("idle", "training", "waiting", "after 2,000 groups"):
        row(f"the stall watch's CPU time, {case} / the wall clock", found[case], 100, "%", 1 / 200)
    row("`should_stop()` / an all-reduce of one number", *found["should_stop"], "µs", 1 / 20)
    row("`all_reduce()` of 20 metrics / 20 of torch's", *found["metrics"], "ms", 1)
    row("`mlenv status` / `import torch`", *found["status"], "s", 1 / 2)
    times = json.loads(output_of(PYTHON, HERE / "many_ranks.py"))
    row("20 metrics on 8,192 simulated ranks / on 8", *times, "ms", 2)


def large_objects() -> None:
    found = json.loads(output_of(*mlenv_run(2), HERE / "large_objects.py"))
    for kind, times in found.items():
        row(f"`all_gather()` of 200 MB, {kind} / `all_gather_object`", *times, "s", 1)


def other_calls() -> None:
    for what, (ours, peer, unit, most) in json.loads(
        output_of(*mlenv_run(2), HERE / "calls.py")
    ).items():
        row(what, ours, peer, unit, most)


def spawning() -> None:
    times = json.loads(output_of(PYTHON, HERE / "spawning.py"))
    row("warm `spawn` of 4 ranks / `torch.multiprocessing.spawn`", *times, "s", 1 / 20)


def marked_tests() -> None:
    for tests, times in json.loads(output_of(PYTHON, HERE / "marked_tests.py")).items():
        what = f"a warm marked test on 2 ranks, among {tests} / `torch.multiprocessing.spawn`"
        row(what, *times, "s", 1 / 10)


def main() -> None:
    # Torch looks up the name of every store connection, and a slow name server would be timed.
    os.environ.update(RES_OPTIONS="attempts:0", CUDA_VISIBLE_DEVICES="", BENCHMARK=str(os.getpid()))
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    versions = (
        "import sys, torch; print('Python', sys.version.split()[0], 'torch', torch.__version__)"
    )
    print(f"{len(os.sched_getaffinity(0))} cores, {output_of(PYTHON, '-c', versions)}")
    print("| mlenv / peer | mlenv | peer | ratio | target | |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as empty:
        os.chdir(empty)
        for benchmark in (
            starting,
            restarting,
            preloading,
            watching,
            hanging,
            connections,
            importing,
            getters,
            init,
            roll_call,
            spawning,
            marked_tests,
            running_job,
            large_objects,
            other_calls,
        ):
            if benchmark.__name__ in sys.argv[1:] or not sys.argv[1:]:
                benchmark()


if __name__ == "__main__":
    main()
