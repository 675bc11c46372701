#!/bin/bash
# Runs any lapsight command under SLURM, and resumes in a new allocation at the time limit:
#
#   sbatch examples/train.sbatch run rsd data.root=/data/cholec80 run.dir=/scratch/rsd
#
# Options given to sbatch replace the ones below. With --array, each task of `run` takes one fold.
# `run` and `evaluate` start a rank for each task. Any other command starts once, on one node.

#SBATCH --nodes=1 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=8
#SBATCH --time=04:00:00 --requeue --signal=B:USR1@300 --open-mode=append

job=$SLURM_JOB_ID
arguments=("$@")
if [ -n "${SLURM_ARRAY_TASK_ID:-}" ]; then
    # In one task of an array, SLURM_JOB_ID refers to the whole array.
    job=${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}
    if [ "$1" = run ]; then
        arguments+=("run.folds=[$SLURM_ARRAY_TASK_ID]")
    fi
fi

srun_options=(--kill-on-bad-exit)
if [ "$1" = run ] || [ "$1" = evaluate ]; then
    cpu_count=${SLURM_CPUS_PER_TASK:-}
else
    srun_options+=(--nodes=1 --ntasks=1 --ntasks-per-node=1)
    cpu_count=${SLURM_CPUS_ON_NODE:-}
fi
if [ -n "$cpu_count" ]; then  # in SLURM 22.05, srun does not inherit --cpus-per-task
    export SRUN_CPUS_PER_TASK=$cpu_count SLURM_CPUS_PER_TASK=$cpu_count
    unset SLURM_TRES_PER_TASK  # srun fails if it disagrees with those
fi

timed_out=no
trap 'timed_out=yes; scancel --signal=TERM "$job"' USR1  # reaches the ranks, not this script
trap : TERM  # at a preemption the ranks get it too, and need this script to outlive them

srun "${srun_options[@]}" lapsight "${arguments[@]}" &
step=$!
while kill -0 "$step" 2>/dev/null; do
    wait "$step"  # a signal interrupts this wait
done
wait "$step"
status=$?

if [ "$timed_out" = yes ] && [ "$status" -ne 0 ]; then
    scontrol requeue "$job"
fi
exit "$status"
