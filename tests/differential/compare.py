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
FIRST_RELEASE = "660019a"  # the only one that has differences with a reason
RELEASES = (FIRST_RELEASE, "5c78734", "240581d")
NEW_WARNINGS = {
    "new warning: MLENV_LAUNCHER in .env": "mlenv: MLENV_LAUNCHER=",
    "new warning: ignoring MLENV_LAUNCHER in .env": "ignoring MLENV_LAUNCHER=",
    "new warning: a world of one under a launcher": "for one world, or MLENV_LAUNCHER=none",
    "new warning: a local variable overrides the launcher": ". Unset LOCAL_",
}


def reason_for_values(new):
    """Return why the values at this step may differ."""
    environ = new["environ"]
    if "MLENV_LAUNCHER" in new["file"] and "TORCHELASTIC_RUN_ID" in environ:
        return "torchrun's ranks win over MLENV_LAUNCHER in .env"
    has_step = "SLURM_STEP_ID" in environ or "SLURM_STEP_NUM_TASKS" in environ
    if environ.get("SLURM_PROCID", "0") != "0" and not has_step:
        return "SLURM_PROCID above 0 is the rank even without a step"
    return None


def parted(old, new):
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return old, new
    return {k: parted(old.get(k), new.get(k)) for k in old | new if old.get(k) != new.get(k)}


def differences(old_steps, new_steps):
    """Yield a reason, or None, with each difference. A sequence ends where its values part."""
    for index, (old, new) in enumerate(zip(old_steps, new_steps, strict=True)):
        if values := parted(old | {"warnings": None}, new | {"warnings": None}):
            yield reason_for_values(new), index, values
            return
        for message in sorted(set(old["warnings"]) ^ set(new["warnings"])):
            reasons = [reason for reason, words in NEW_WARNINGS.items() if words in message]
            if reasons and message in new["warnings"]:
                yield reasons[0], index, message
            else:
                yield reason_for_values(new), index, (message in new["warnings"], message)
                return


def start(count, source, output):
    command = [sys.executable, HERE / "sequences.py", count]
    with output.open("w") as file:
        return subprocess.Popen(command, env={"PYTHONPATH": source}, cwd=output.parent, stdout=file)


def compare(commit, olds, news):
    """Print the differences from one release. Return whether all have a reason."""
    counts = collections.Counter()
    for seed, lines in enumerate(zip(olds, news, strict=True)):
        old, new = map(json.loads, lines)
        found = [
            (reason if commit == FIRST_RELEASE else None, *rest)
            for reason, *rest in differences(old, new)
        ]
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
