"""Make the checkout's .venv, or do nothing if it is already complete and current."""

import fcntl
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import pip_sources
import torch_builds

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = str(VENV / "bin/python")
# Written last, so an environment without it is one whose install was interrupted.
STAMP = VENV / "rlperf-install.json"
# Another torch has its own requirements on these.
TIED_TO_TORCH = {"torch", "torchvision", "sympy", "mpmath", "networkx", "fsspec", "setuptools"}
UV = "uv>=0.13,<1"
# All that `rlperf health` imports.
FOR_HEALTH = [
    "charset-normalizer",
    "nvidia-ml-py",
    "prometheus-client",
    "psutil",
    "pydantic",
    "rich",
    "typer",
]

Torch = dict[str, str]
Part = Literal["health", "product", "dev"]


class Refusal(Exception):
    """Nothing that could be installed would work."""


def say(text: str) -> None:
    print(text, file=sys.stderr)


def name_of(requirement: str) -> str:
    return re.sub(r"[._]", "-", re.split(r"[^\w.-]", requirement)[0]).lower()


def without(pins: Iterable[str], names: set[str]) -> list[str]:
    return [pin for pin in pins if name_of(pin) not in names]


def torch_to_keep(keep: str | None) -> tuple[str, Torch | None]:
    """The interpreter to build on, and its torch if that is kept."""
    if keep is not None and keep.lower() in ("", "0", "no", "false", "off"):
        return sys.executable, None
    if keep:
        if found := torch_builds.torch_of(sys.executable):
            return sys.executable, found
        raise Refusal(
            f"RLPERF_KEEP_TORCH is set, but {sys.executable} has no torch. "
            "Set PYTHON to the interpreter that has it."
        )
    pythons = [sys.executable] if os.environ.get("PYTHON") else torch_builds.image_pythons()
    others = [each for each in pythons if not Path(shutil.which(each) or "").is_relative_to(VENV)]
    return torch_builds.working_torch(others, torch_builds.find_gpus()) or (sys.executable, None)


def torch_to_install(pip: list[str], tested: str, config: pip_sources.Config) -> str:
    gpus, offered = torch_builds.find_gpus(), torch_builds.offered(pip, pip_sources.for_pip(config))
    pinned = re.findall(
        r"(?m)^torch ?={2,3} ?([\w.+]+)", "\n".join(pip_sources.constraint_lines(config))
    )
    # A pin that the sources do not list is a local build, which is its maker's to vouch for.
    offered = [each for each in offered if {each, each.partition("+")[0]} & set(pinned)] or offered
    if not offered:  # The install will say what is wrong with the sources.
        return f"torch=={tested}"
    if not (version := torch_builds.choose(offered, tested, gpus)):
        card = f"this GPU with driver {gpus.driver}" if gpus else "this machine"
        raise Refusal(
            f"pip's sources have no torch from 2.7 on that runs on {card}. Update the driver, or "
            "add an index with an older CUDA's build to PIP_EXTRA_INDEX_URL."
        )
    if not gpus and "+cpu" not in version:
        say("There is no GPU, but pip's sources have no CPU build of torch, so CUDA comes with it.")
    return f"torch==={version}"  # With ==, any +build of that release would do.


def pins_to_try(torch: str | None, ours: list[str], theirs: list[str]) -> Iterator[list[str]]:
    """The tested versions, giving way only as far as pip's own constraints demand."""
    is_tested = torch and torch.replace("===", "==").removesuffix("+cpu") in ours
    pins = [*without(ours, {"torch"} if is_tested else TIED_TO_TORCH), *filter(None, [torch])]
    yield pins
    if named := set(map(name_of, theirs)) - {""}:
        exact = {name_of(line) for line in theirs if re.search("==|@", line)}
        yield without(pins, exact | (TIED_TO_TORCH if "torch" in exact else set()))
        yield [torch] if torch and "torch" not in named else []


def install(python: str, kept: Torch | None, part: Part, fresh: bool, work: Path) -> None:
    what = "what `rlperf health` needs" if part == "health" else "rlperf"
    say(
        f"Installing {what} into {VENV}"
        + (f", with torch {kept['version']} kept." if kept else ".")
    )
    STAMP.unlink(missing_ok=True)
    if fresh:
        lacks = ["--without-pip"] if find_spec("pip") else []  # uv installs pip sooner.
        subprocess.run([python, "-m", "venv", "--clear", *lacks, str(VENV)], check=True)
    if kept:
        # Unlike --system-site-packages, this also finds a torch in another virtual environment.
        [packages] = VENV.glob("lib/python*/site-packages")
        (packages / "kept-torch.pth").write_text(kept["folder"] + "\n")
    pip = [sys.executable if find_spec("pip") else PYTHON, "-m", "pip"]
    config, ours = pip_sources.read_config(pip), (ROOT / "constraints.txt").read_text().splitlines()
    tested = next(pin for pin in ours if name_of(pin) == "torch").partition("==")[2]
    getting_uv = subprocess.Popen(
        [*pip, "install", "--quiet", "--target", work / "uv", UV], stderr=subprocess.DEVNULL
    )
    with getting_uv:
        torch = None if kept or part == "health" else torch_to_install(pip, tested, config)
    if getting_uv.returncode:
        say("pip's sources have no uv, so pip does the work. This takes a few minutes, once.")
        command, environment = [*pip, "--python", PYTHON, "install", "--quiet"], dict(os.environ)
    else:
        command = [str(work / "uv/bin/uv"), "pip", "install", "--quiet", "--python", PYTHON]
        command += pip_sources.uv_options(config)
        environment = pip_sources.uv_environment(config)
        if kept:  # uv does not look where the kept one is. BenchMARL never imports torchvision.
            (work / "kept.txt").write_text("torch\ntorchvision\n")
            command += ["--excludes", str(work / "kept.txt")]
        # Otherwise Python compiles only what it imports, which is a small part and much sooner.
        if sys.flags.dont_write_bytecode or part != "product":
            command.append("--compile-bytecode")
    command += ["--constraint", str(work / "pins.txt")]
    tries = list(pins_to_try(torch, ours, pip_sources.constraint_lines(config)))
    if part == "health":
        run_installer([*command, *FOR_HEALTH], environment, tries, work)
        run_installer([*command, "--no-deps", "--editable", "."], environment, tries, work)
    else:
        wanted = ["--editable", ".[dev]" if part == "dev" else ".", "pip"]
        run_installer([*command, *wanted], environment, tries, work)


def run_installer(
    command: list[str], environment: dict[str, str], tries: list[list[str]], work: Path
) -> None:
    for pins in tries:
        (work / "pins.txt").write_text("\n".join(pins) + "\n")
        done = subprocess.run(command, cwd=ROOT, env=environment, stderr=subprocess.PIPE, text=True)
        if not done.returncode:
            return
    say(re.sub(r"(?<=://)[^/\s]+@", "***@", done.stderr))
    done.check_returncode()


def main() -> None:
    with (ROOT / ".venv.lock").open("w") as lock, tempfile.TemporaryDirectory() as work:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            have: dict[str, Any] = json.loads(STAMP.read_text())
        except (OSError, ValueError):
            have = {}
        is_intact = have.get("root") == str(ROOT) and all(
            (VENV / "bin" / name).exists() for name in ("python", "rlperf")
        )
        is_whole = is_intact and not have.get("only_health")
        only_health = "--health" in sys.argv and not is_whole
        keep = os.environ.get("RLPERF_KEEP_TORCH")
        if only_health or (is_whole and keep is None):
            python, kept = sys.executable, have["torch"] if is_whole else None
        else:
            python, kept = torch_to_keep(keep)
        is_asked = not {"--no-dev", "--health"} & set(sys.argv)
        dev = is_asked or (is_whole and have.get("dev", True))
        inputs = b"".join(
            (ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt")
        )
        digest = hashlib.sha256(inputs).hexdigest()
        want = {"root": str(ROOT), "torch": kept, "inputs": digest, "dev": dev}
        want |= {"only_health": True} if only_health else {}
        if not is_intact or have != want:
            part: Part = "health" if only_health else "dev" if dev else "product"
            install(python, kept, part, not is_intact or have["torch"] != kept, Path(work))
            STAMP.write_text(json.dumps(want))


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except Refusal as refusal:
        say(str(refusal))
        sys.exit(2)
    except (subprocess.CalledProcessError, OSError) as error:
        lacks_venv = "venv" in getattr(error, "cmd", ())
        cause = f" {error}." if isinstance(error, OSError) else ""
        hint = " On Debian, install python3-venv." * lacks_venv
        say(f"The install failed.{cause}{hint} Run the command again to retry.")
        sys.exit(3)
