#!/usr/bin/env bash
# Submit it from a folder that all nodes share, with deepshard on PATH.
#SBATCH --job-name=deepshard
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
# The ranks get this signal five minutes before the limit, and then save a checkpoint and stop.
#SBATCH --signal=USR1@300
#SBATCH --requeue

# Each rank sees all its node's GPUs, as NCCL's fastest paths need, and picks one by SLURM_LOCALID.
srun --mpi=pmix --cpus-per-task="$SLURM_CPUS_PER_TASK" \
  deepshard train --device cuda --config ds_config.json --model gpt2 --data text.txt \
  --steps 100000 --output my-run --save-every 1000 --keep-last 3 --resume-if-present
status=$?

# 3 means that the run has stopped on request, with steps left.
if ((status == 3)); then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
