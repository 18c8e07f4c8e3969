"""Runs a command on a simulated machine: scripts/simulate MACHINE COMMAND..."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from simulation import host
from simulation.machines import MACHINES

if len(sys.argv) < 3 or sys.argv[1] not in MACHINES:
    sys.exit(f"{__doc__}\nMACHINE is one of: {', '.join(MACHINES)}")
if reason := host.why_no_cuda():
    sys.exit(f"Cannot simulate: {reason}.")
with tempfile.TemporaryDirectory() as scratch:
    host.write(folder := Path(scratch, "machine"), MACHINES[sys.argv[1]])
    # A simulated rate must never enter a real home or MLflow.
    apart = {
        "RLPERF_HOME": str(Path(".simulation_cache/home").absolute()),
        "MLFLOW_TRACKING_URI": "",
    }
    environment = os.environ | apart | host.environment(folder, cuda=True)
    sys.exit(subprocess.run(sys.argv[2:], env=environment).returncode)
