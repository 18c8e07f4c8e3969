#!/bin/sh
# Finds the slow node among many, for example: sbatch --nodes=16 deployments/slurm-nodes.sbatch
#SBATCH --job-name=rlperf-nodes
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --no-kill
#SBATCH --gpus-per-node=8
#SBATCH --mem=0
#SBATCH --time=00:20:00

# If a node goes down, or its task ends badly, rank 0 must go on, to name it.
exec srun --no-kill --kill-on-bad-exit=0 --wait=0 "${RLPERF:-/opt/rlperf/.venv/bin/rlperf}" measure \
  --profile nodes \
  --home "${RLPERF_HOME:-$HOME/rlperf}" \
  --reason "Slurm job $SLURM_JOB_ID"
