#!/bin/bash
# One run in an allocation of your own making: sbatch [FLAGS] jobs/train.sbatch RUN.toml [OPTIONS]
# Edit the flags for your site. For scripts that are written from a profile, with retries and chaining too, use
# `largebatch plan NAME --cluster FILE --sbatch DIR`.
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=16
#SBATCH --time=240
#SBATCH --signal=USR2@180
#SBATCH --requeue
#SBATCH --open-mode=append

trap : TERM # the ranks get it too, and need this shell to outlive them
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" largebatch train "$@" || exit

# A warning made the ranks save and exit. Go on in a new allocation, unless the job was cancelled.
if largebatch status "$@" --json | grep -q '"state": "stopped"'; then
    [ "$(squeue -h -j "$SLURM_JOB_ID" -o %T)" != RUNNING ] || scontrol requeue "$SLURM_JOB_ID"
fi
