#!/bin/sh
# Measures one whole node, for example: sbatch --nodelist=node-1 deployments/slurm-benchmark.sbatch
#
# All nodes may share the home, and `rlperf machines --home ...` then shows them together.
#SBATCH --job-name=rlperf
#SBATCH --nodes=1
#SBATCH --exclusive
#SBATCH --gpus-per-node=8
#SBATCH --mem=0
#SBATCH --time=00:20:00

# `measure` needs no server, and no SQLite on a network file system. `rlperf sync` publishes later.
exec "${RLPERF:-/opt/rlperf/.venv/bin/rlperf}" measure \
  --profile "${PROFILE:-quick}" \
  --home "${RLPERF_HOME:-$HOME/rlperf}" \
  --machine "$SLURMD_NODENAME" \
  --reason "Slurm job $SLURM_JOB_ID"
