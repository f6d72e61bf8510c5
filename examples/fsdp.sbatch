#!/bin/sh
# Submit from this folder: sbatch fsdp.sbatch
#SBATCH --nodes=2 --ntasks-per-node=1
#SBATCH --time=60
#SBATCH --signal=USR1@300
#SBATCH --requeue --open-mode=append

export MLENV_STALL_LIMIT="${MLENV_STALL_LIMIT:-900}"
srun mlenv run --max-restarts 2 fsdp.py
