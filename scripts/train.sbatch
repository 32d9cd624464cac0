#!/usr/bin/env bash
# sbatch scripts/train.sbatch +experiment=pretrain data.sources=my/corpus trainer=fsdp
#
# Submit from a directory that all nodes share, with Trimtab's environment active.
# No real SLURM cluster has run this script.
#SBATCH --job-name=trimtab
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
srun --kill-on-bad-exit=1 trimtab train "$@"
status=$?

# 138 is the exit after SIGUSR1: time is nearly up and the step is saved. The same command resumes.
if [ "$status" -eq 138 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
