"""Make the checkout's .venv, or do nothing if it is already complete and current."""

import fcntl
import hashlib
import importlib.metadata
import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
# Written last, so an environment without it is one whose install was interrupted.
STAMP = VENV / "rlperf-install.json"
# A kept torch has its own requirements on these.
TIED_TO_TORCH = ("torch", "torchvision", "sympy", "mpmath", "networkx", "fsspec", "setuptools")


def own_torch() -> dict[str, str]:
    """The version and folder of the torch that this interpreter has."""
    try:
        found = importlib.metadata.distribution("torch")
    except importlib.metadata.PackageNotFoundError:
        sys.exit(
            f"RLPERF_KEEP_TORCH is set, but {sys.executable} has no torch. "
            "Set PYTHON to the interpreter that has it."
        )
    return {"version": found.version, "folder": str(found.locate_file(""))}


def constraints(kept: dict[str, str] | None) -> str:
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    if kept:
        lines = [line for line in lines if line.partition("==")[0] not in TIED_TO_TORCH]
        lines.append(f"torch=={kept['version']}")
    return "\n".join(lines) + "\n"


def install(kept: dict[str, str] | None, fresh: bool) -> None:
    print(f"Installing rlperf into {VENV}. This takes a few minutes, once.", file=sys.stderr)
    STAMP.unlink(missing_ok=True)
    if fresh:
        venv.create(VENV, clear=True, symlinks=True, with_pip=True)
    if kept:
        # Unlike --system-site-packages, this also finds a torch in another virtual environment.
        packages = sysconfig.get_path("purelib", "venv", vars={"base": str(VENV)})
        Path(packages, "kept-torch.pth").write_text(kept["folder"] + "\n")
    (VENV / "constraints.txt").write_text(constraints(kept))
    pip = [str(VENV / "bin/python"), "-m", "pip", "install", "--quiet", "--compile"]
    pip += ["--constraint", ".venv/constraints.txt", "--editable", ".[dev]"]
    subprocess.run(pip, check=True, cwd=ROOT, stdout=sys.stderr)


def main() -> None:
    with (ROOT / ".venv.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            have = json.loads(STAMP.read_text())
        except (OSError, ValueError):
            have = {}
        keep = os.environ.get("RLPERF_KEEP_TORCH")
        kept = have.get("torch") if keep is None else None if keep in ("", "0") else own_torch()
        inputs = (ROOT / "pyproject.toml").read_text() + constraints(kept)
        digest = hashlib.sha256(inputs.encode()).hexdigest()
        want = {"root": str(ROOT), "torch": kept, "inputs": digest}
        intact = (VENV / "bin/python").exists() and (VENV / "bin/rlperf").exists()
        if intact and have == want:
            return
        reusable = intact and have.get("root") == want["root"] and have.get("torch") == kept
        try:
            install(kept, fresh=not reusable)
        except subprocess.CalledProcessError as error:
            hint = " On Debian, install python3-venv." if "ensurepip" in error.cmd else ""
            print(f"The install failed.{hint} Run the command again to retry.", file=sys.stderr)
            sys.exit(3)
        STAMP.write_text(json.dumps(want))


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
