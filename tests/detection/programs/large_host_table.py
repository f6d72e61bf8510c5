"""Prints whether the tasks of 50,000 uneven Slurm nodes are read right."""

from mlenv.core.values import Environment
from mlenv.detection.slurm import Slurm

numbers = range(0, 100_000, 2)
hosts, counts = ",".join(map(str, numbers)), ",".join(str(1 + n % 3) for n in numbers)
step = {"SLURM_STEP_NODELIST": f"n[{hosts}]", "SLURM_STEP_TASKS_PER_NODE": counts}
print(Slurm().tasks_by_host(Environment(step)) == {f"n{n}": 1 + n % 3 for n in numbers})
