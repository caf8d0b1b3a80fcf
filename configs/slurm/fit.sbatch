#!/bin/bash
# Fill in the account, activate the environment that has plfed, and give the options of `plfed fit`:
#
#     sbatch fit.sbatch --config configs/fedrep/cifar10.yaml --data.root data/cifar10
#
# A job that is pre-empted, or nears its time limit, saves its last round, is requeued and continues by itself.
# A task is a rank. For GPUs, ask for one a task:
#
#     sbatch --nodes=2 --ntasks-per-node=4 --gres=gpu:4 fit.sbatch ...
#
#SBATCH --account=YOUR_ACCOUNT
#SBATCH --job-name=plfed
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=1
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

set -euo pipefail

export OMP_NUM_THREADS="$SLURM_CPUS_PER_TASK"
exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 plfed fit "$@"
