"""Virtual environments for workloads whose requirements conflict with rlperf's, or are large."""

import importlib.metadata
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from rlperf_core.errors import RlperfError, UsageError, suggest
from rlperf_core.records.hardware import Gpu

_REQUIREMENTS = {
    "sample-factory": (
        "sample-factory==2.1.1",
        "ale-py>=0.12,<0.13",
        "gymnasium<1",
        "numpy<2",
        "opencv-python-headless<4.12",
    ),
    "mujoco-warp": ("mujoco-warp==4.2.0", "warp-lang==1.20.1"),
}
_WARP_DRIVER, _WARP_CAPABILITY = 580, 7.5  # As that release of warp-lang states them.
_READY = "rlperf-ready"


def interpreter(environments: Path, name: str) -> Path | None:
    """The side environment's Python, if its install finished."""
    python = environments / name / "bin/python"
    return python if (environments / name / _READY).exists() and python.exists() else None


def packages(environments: Path, name: str) -> Path | None:
    """Its folder of packages, for one that only adds to rlperf's own."""
    found = (environments / name).glob("lib/python*/site-packages")
    return next(found, None) if interpreter(environments, name) else None


def why_unusable(name: str, gpu: Gpu) -> str | None:
    """Why the pinned packages cannot run on this card. It is None if they can, or if unknown."""
    if name != "mujoco-warp":
        return None
    if gpu.capability and float(gpu.capability) < _WARP_CAPABILITY:
        return (
            f"Warp needs a Turing card or later (compute capability {_WARP_CAPABILITY}), and "
            f"gpu{gpu.index} has {gpu.capability}"
        )
    if gpu.driver and int(gpu.driver.partition(".")[0]) < _WARP_DRIVER:
        return f"Warp needs driver {_WARP_DRIVER} or later, and this machine has {gpu.driver}"
    return None


def set_up(environments: Path, name: str) -> Path:
    if name not in _REQUIREMENTS:
        raise UsageError(f"There is no side environment '{name}'. {suggest(name, _REQUIREMENTS)}")
    folder = environments / name
    if interpreter(environments, name):
        return folder
    try:
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        pip = [str(folder / "bin/python"), "-m", "pip", "install", "--quiet"]
        if name == "mujoco-warp":  # It runs on rlperf's own MuJoCo and NumPy.
            installs = [["--no-deps", "--no-compile", *_REQUIREMENTS[name]]]
        else:
            _borrow_torch(folder)
            # Sample Factory asks for the OpenCV that needs a display, which servers lack.
            headless = ["--force-reinstall", "--no-deps", _REQUIREMENTS[name][-1]]
            installs = [list(_REQUIREMENTS[name]), headless]
        for arguments in installs:
            subprocess.run([*pip, *arguments], check=True, stdout=sys.stderr)
    except (subprocess.CalledProcessError, OSError) as error:
        raise RlperfError(
            f"Could not install {name}: {error} Run the command again to retry."
        ) from error
    (folder / _READY).touch()
    return folder


def _borrow_torch(folder: Path) -> None:
    """Link this environment's torch and its CUDA libraries in, which saves several GB."""
    packages = Path(sysconfig.get_path("purelib", "venv", vars={"base": str(folder)}))
    for distribution in importlib.metadata.distributions():
        name = distribution.name.lower()
        if name in ("torch", "triton") or name.startswith(("nvidia-", "cuda-")):
            for top in {file.parts[0] for file in distribution.files or []} - {"..", "__pycache__"}:
                if not (packages / top).exists():
                    (packages / top).symlink_to(str(distribution.locate_file(top)))
