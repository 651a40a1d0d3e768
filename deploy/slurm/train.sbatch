#!/bin/bash
# One replica for each task of a job array. Each is queued, started, preempted and requeued on its own.
#
#     export LIGHTHOUSE_URL=HOST:29510 LIGHTHOUSE_TOKEN_FILE=~/lighthouse-token
#     sbatch train.sbatch train.py --checkpoint-dir /shared/my-run
#     sbatch --array=0-7 --gpus-per-node=4 train.sbatch --ranks 4 train.py --checkpoint-dir /shared/my-run
#
#SBATCH --job-name=train
#SBATCH --array=0-2
#SBATCH --nodes=1
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=%x-%A_%a.log
# Warn this shell so many seconds before the time limit. They must cover the longest step and one save.
#SBATCH --signal=B:USR1@300

export LIGHTHOUSE_JOB=${LIGHTHOUSE_JOB:-slurm-$SLURM_ARRAY_JOB_ID}

# On the warning, the replica finishes its step, saves if the job needs that, and leaves.
trap 'kill -TERM "$launcher"' USR1
# SIGTERM is scancel, which must not requeue, or a preemption, which Slurm requeues by itself.
trap 'terminated=yes; kill -TERM "$launcher"' TERM

lighthouse-run "$@" &
launcher=$!
# A trap interrupts `wait`, so wait until the launcher is gone, and once more for its status.
while kill -0 "$launcher" 2>/dev/null; do wait "$launcher"; done
wait "$launcher"
status=$?

if [ "$status" = 75 ] && [ -z "$terminated" ]; then
    scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
fi
exit "$status"
