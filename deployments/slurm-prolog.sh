#!/bin/sh
# A Slurm prolog that drains a node whose GPUs are sick, before a job lands on it.
#
# In slurm.conf: Prolog=/etc/slurm/rlperf-prolog.sh. A prolog gets no PATH, so name the programs.
RLPERF=${RLPERF:-/opt/rlperf/.venv/bin/rlperf}
SCONTROL=${SCONTROL:-/usr/bin/scontrol}
STATE=${RLPERF_HOME:-/var/lib/rlperf}

# Slurm sets this to the job's cards, and a prolog should look at all of them.
unset CUDA_VISIBLE_DEVICES
report=$("$RLPERF" health --home "$STATE" 2>&1)
case $? in
0) exit 0 ;;
1 | 3) ;; # A sick card, or a driver that cannot be read.
*)        # rlperf is missing or wrongly configured, which is no reason to drain a cluster.
  printf '%s\n' "$report" >&2
  exit 0
  ;;
esac
reason=${report%%'
'*}
"$SCONTROL" update nodename="$SLURMD_NODENAME" state=drain reason="$reason"
exit 1 # Slurm then puts the job back in the queue.
