"""Compares the registry with the releases', and fails on a difference that has no listed reason.

Usage: ./dev compare [sequences] [commit ...]
"""

import collections
import json
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
DEADLINE = 3000
FIRST_RELEASE = "660019a"
RELEASES = (FIRST_RELEASE, "5c78734", "240581d", "88a9172")
ERRORS = ("ConfigError", "NotSetError")
NUMBERS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
NO_VALUES = ("step", "environ", "file", "warnings", "group")


def reason_in_first_release(new):
    """Return why the values at this step may differ from that release's alone."""
    environ = new["environ"]
    if "MLENV_LAUNCHER" in new["file"] and "TORCHELASTIC_RUN_ID" in environ:
        return "torchrun's ranks win over MLENV_LAUNCHER in .env"
    if has_rank_without_step(environ):
        return "SLURM_PROCID above 0 is the rank even without a step"
    return None


def has_rank_without_step(environ):
    has_step = "SLURM_STEP_ID" in environ or "SLURM_STEP_NUM_TASKS" in environ
    return environ.get("SLURM_PROCID", "0") != "0" and not has_step


def reason_for_step(old, new):
    """Return why any value at this step may differ."""
    environ, file = new["environ"], new["file"]
    if new["group"] == 1 and new["get_world_size"] != 1:
        return "a group of one does not replace a larger world"
    if "MLENV_LAUNCHER" in file and "CROSS_RANK" in environ:
        return "DeepSpeed's ranks win over MLENV_LAUNCHER in .env"
    if "MLENV_LAUNCHER" in file and new["topology"] == "ConfigError":
        return "MLENV_LAUNCHER in .env cannot make a task a world of one"
    if "WORLD_SIZE=1" in file and old["get_world_size"] == 1 != new["get_world_size"]:
        return "a world of one in .env yields to half of a larger one"
    if file and has_rank_without_step(environ):
        return "SLURM_PROCID above 0 leaves .env no ranks"
    return None


def reason_for_value(name, old, new):
    """Return why one getter's answer may differ."""
    environ, answer = new["environ"], new[name]
    has_numbers = any(map(environ.get, NUMBERS))
    if name == "child" and answer == "ConfigError" and has_numbers:
        return "inherited variables at odds with the launcher are an error"
    is_guess = any("guessing" in message for message in old["warnings"])
    if is_guess and answer in ERRORS and not name.endswith("_optional") and name != "topology":
        return "an error in place of a guess"
    if name == "is_distributed" and is_guess and answer is True:
        return "a rank above 0 is distributed"
    if "NODE_RANK" in environ and differ_only_in(name, old, new, "node_rank"):
        return "NODE_RANK does not overrule a launcher"
    if (
        "WORLD_SIZE=1" in new["file"]
        and new["group"]
        and differ_only_in(name, old, new, "launcher")
    ):
        return "a world of one in .env is not the launcher of a larger group"
    if "JOB_COMPLETION_INDEX" in environ and (is_guess or environ.get("RANK") == "0"):
        return "a pod's index counts beside RANK=0"
    if "LOCAL_SIZE" in environ and "LOCAL_WORLD_SIZE" in environ:
        return "LOCAL_WORLD_SIZE does not overrule DeepSpeed"
    return None


def differ_only_in(name, old, new, field):
    if name not in ("topology", "child"):
        return name == f"get_{field}"
    if not (isinstance(old[name], dict) and isinstance(new[name], dict)):
        return old[name] == "ConfigError"  # the stray value was out of range
    return parted(old[name], new[name]).keys() <= {field, "sources"}


def parted(old, new):
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return old, new
    return {k: parted(old.get(k), new.get(k)) for k in old | new if old.get(k) != new.get(k)}


def differences(commit, old_steps, new_steps):
    """Yield a reason, or None, with each difference. A sequence ends where its states part."""
    for index, (old, new) in enumerate(zip(old_steps, new_steps, strict=True)):
        for_all = reason_for_step(old, new)
        if commit == FIRST_RELEASE:
            for_all = for_all or reason_in_first_release(new)
        changed = parted(old | {"warnings": None}, new | {"warnings": None})
        if changed.keys() & set(NO_VALUES):
            yield for_all, index, changed
            return
        for name, answers in changed.items():
            yield for_all or reason_for_value(name, old, new), index, {name: answers}
        # Only `load_dotenv()` warns here, of what the releases have warned of too.
        if added := set(new["warnings"]) - set(old["warnings"]):
            yield for_all, index, added


def start(count, source, output):
    command = [sys.executable, HERE / "sequences.py", count]
    with output.open("w") as file:
        return subprocess.Popen(command, env={"PYTHONPATH": source}, cwd=output.parent, stdout=file)


def compare(commit, olds, news):
    """Print the differences from one release. Return whether all have a reason."""
    counts = collections.Counter()
    for seed, lines in enumerate(zip(olds, news, strict=True)):
        old, new = map(json.loads, lines)
        found = list(differences(commit, old, new))
        counts.update({reason for reason, _, _ in found} or ["no difference"])
        for index, details in ((i, d) for reason, i, d in found if reason is None):
            print(f"seed {seed}: {[each['step'] for each in new[: index + 1]]}\n  {details}")
    print(f"against {commit}:")
    for reason, number in counts.most_common():
        print(f"{number:6} {reason or 'UNEXPLAINED'}")
    return None not in counts


def main(count="2000", *commits):
    with tempfile.TemporaryDirectory() as temporary:
        directory, commits, verdicts = Path(temporary), commits or RELEASES, []
        runs = [start(count, ROOT, directory / "new.jsonl")]
        for commit in commits:
            source = Path(tempfile.mkdtemp(dir=directory))
            archive = subprocess.check_output(["git", "archive", commit, "mlenv"], cwd=ROOT)
            subprocess.run(["tar", "x"], input=archive, cwd=source, check=True)
            runs.append(start(count, source, source / "old.jsonl"))
            if any([run.wait(DEADLINE) for run in runs]):  # noqa: C419
                sys.exit("a sequence crashed")
            with (source / "old.jsonl").open() as olds, (directory / "new.jsonl").open() as news:
                verdicts.append(compare(commit, olds, news))
    return int(not all(verdicts))


sys.exit(main(*sys.argv[1:]))
