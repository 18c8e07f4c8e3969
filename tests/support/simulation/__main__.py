"""Runs a command on a simulated machine: scripts/simulate MACHINE COMMAND..."""

import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from rlperf_core.errors import UsageError
from simulation import host, recorded
from simulation.machines import MACHINES


def refuse(message):
    print(message, file=sys.stderr)
    sys.exit(2)


if len(sys.argv) < 3 or not (sys.argv[1] in MACHINES or Path(sys.argv[1]).exists()):
    refuse(
        f"{__doc__}\nMACHINE is a file with the output of nvidia-smi -q or nvidia-smi -q -x, or "
        f"one of: {', '.join(MACHINES)}"
    )
try:
    machine = MACHINES.get(sys.argv[1]) or recorded.read(Path(sys.argv[1]))
except (UsageError, ValueError) as error:
    refuse(f"Cannot replay {sys.argv[1]}: {error}")
if reason := host.why_no_cuda():
    refuse(f"Cannot simulate: {reason}.")
home = Path(".simulation_cache/home").absolute()
if sys.argv[1] not in MACHINES:  # In one home, each would miss the cards of the one before it.
    cards = [(card["uuid"], card["bus"], card.get("name")) for card in machine["cards"]]
    home = home.with_name(f"home-{hashlib.sha256(repr(cards).encode()).hexdigest()[:8]}")
    said = "A replay has no NVLinks and no kernel log, since nvidia-smi -q gives neither."
    if isinstance(attached := machine["attached"], int) and attached > len(cards):
        said += f" The file describes only {len(cards)} of the {attached} attached GPUs."
    print(said, file=sys.stderr)
with tempfile.TemporaryDirectory() as scratch:
    host.write(folder := Path(scratch, "machine"), machine)
    # A simulated rate must never enter a real home or MLflow.
    apart = {"RLPERF_HOME": str(home), "MLFLOW_TRACKING_URI": ""}
    environment = os.environ | apart | host.environment(folder, cuda=True)
    sys.exit(subprocess.run(sys.argv[2:], env=environment).returncode)
