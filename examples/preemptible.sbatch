#!/bin/sh
# Submit from this folder: sbatch preemptible.sbatch
#SBATCH --nodes=2 --ntasks-per-node=1
#SBATCH --time=60
#SBATCH --signal=USR1@300
#SBATCH --requeue --open-mode=append

# For several ranks on each node: srun mlenv run preemptible.py
srun --kill-on-bad-exit python preemptible.py
