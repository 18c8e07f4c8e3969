"""The installer, with the real pip and uv, on a small project and wheels that are made here."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import install
import pip_sources
from torch_builds import Gpus, choose

SCRIPTS = Path(__file__).parent.parent / "scripts"
PYPI = ["2.14.1", "2.13.0", "2.10.0", "2.8.0", "2.7.1", "2.6.0"]
TORCH = "class ones:\n    __init__ = lambda s, *a, **k: None\n    sum = item = lambda s: s\n"
BACKEND = """import pathlib, shutil
def build_editable(folder, *_, **__):
    [wheel] = pathlib.Path().glob("rlperf-*.whl")
    return pathlib.Path(shutil.copy(wheel, folder)).name
"""


@pytest.mark.parametrize(
    ("offered", "gpus", "chosen"),
    [
        ([*PYPI, "2.13.0+cpu"], None, "2.13.0+cpu"),
        ([*PYPI, "2.9.1+cpu"], None, "2.9.1+cpu"),
        (PYPI, None, "2.13.0"),
        ([*PYPI, "2.13.0+cpu"], Gpus(580, [9.0]), "2.13.0"),
        (PYPI, Gpus(550, [8.9]), "2.10.0"),
        ([*PYPI, "2.13.0+cu126"], Gpus(550, [8.9]), "2.13.0+cu126"),
        ([*PYPI, "2.13.0+cu126"], Gpus(570, [12.0]), "2.10.0"),
        (PYPI, Gpus(580, [7.0]), "2.10.0"),
        (PYPI, Gpus(580, [6.1]), "2.7.1"),
        (["2.10.0+cu128", "2.11.0+cu128"], Gpus(570, [7.0]), "2.10.0+cu128"),
        (["2.10.0+cu128", "2.11.0+cu128"], Gpus(570, [7.5]), "2.11.0+cu128"),
        (PYPI, Gpus(470, [8.0]), None),
    ],
)
def test_it_picks_a_torch_that_the_machine_can_run(offered, gpus, chosen, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    assert choose(offered, "2.13.0", gpus) == chosen


@pytest.mark.parametrize(
    ("offered", "gpus", "chosen"),
    [
        (PYPI, Gpus(570, [9.0]), None),
        ([*PYPI, "2.9.1+cu128"], Gpus(570, [9.0]), "2.9.1+cu128"),
        (PYPI, Gpus(580, [9.0]), "2.13.0"),
        (["2.10.0"], None, "2.10.0"),
    ],
)
def test_on_arm_pypis_older_builds_have_no_cuda(offered, gpus, chosen, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    assert choose(offered, "2.13.0", gpus) == chosen


def test_uv_gets_pips_sources_and_none_of_its_own(monkeypatch, tmp_path):
    monkeypatch.setenv("UV_EXTRA_INDEX_URL", "http://127.0.0.1:1/other")
    config = {"index-url": "http://a:pw@127.0.0.1:1/", "find-links": f"{tmp_path} /no/such"}
    environment = pip_sources.uv_environment(config)
    assert environment["UV_DEFAULT_INDEX"] == config["index-url"]
    assert environment["UV_FIND_LINKS"] == tmp_path.as_uri()
    assert "UV_EXTRA_INDEX_URL" not in environment
    assert "pw" not in " ".join(pip_sources.uv_options(config))


def wheel(folder, name, version, files=(), requires=()):
    info = f"{name}-{version}.dist-info"
    metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"]
    files = dict(files) | {
        f"{info}/METADATA": "\n".join(metadata + [f"Requires-Dist: {each}" for each in requires]),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        for path, text in files.items():
            member = zipfile.ZipInfo(path)
            member.external_attr = 0o100755 << 16
            archive.writestr(member, text)
        archive.writestr(f"{info}/RECORD", "".join(f"{path},,\n" for path in files))


class Clone:
    def __init__(self, folder, image, has_uv):
        self.root, self.wheels, self.image = folder / "a clone", folder / "wheels", folder / "image"
        shutil.copytree(SCRIPTS, self.root / "scripts")
        self.wheels.mkdir()
        shutil.copytree(image, self.image, symlinks=True)
        for version in ("2.13.0", "2.13.0+cpu", "2.14.1"):
            wheel(self.wheels, "torch", version, {"torch.py": TORCH})
        wheel(self.wheels, "pip", "1")
        if has_uv:
            launcher = f'#!/bin/sh\nexec "{has_uv}" "$@"\n'
            wheel(self.wheels, "uv", "0.13", {"uv-0.13.data/scripts/uv": launcher})
        entry = {"rlperf-1.dist-info/entry_points.txt": "[console_scripts]\nrlperf = os:getpid"}
        wheel(self.root, "rlperf", "1", entry, ["torch>=2.7"])
        (self.root / "backend.py").write_text(BACKEND)
        (self.root / "pyproject.toml").write_text(
            '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
        )
        (self.root / "constraints.txt").write_text("torch==2.13.0\n")
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(("PIP_", "RLPERF_"))}
        self.env |= {
            "PYTHON": str(self.image / "bin/python"),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": str(self.wheels),
            "UV_CACHE_DIR": str(folder / "cache"),
        }

    def give_the_image_torch(self, version, source=TORCH):
        wheel(self.image, "torch", version, {"torch.py": source})
        with zipfile.ZipFile(next(self.image.glob("*.whl"))) as archive:
            archive.extractall(next(self.image.glob("lib/*/site-packages")))

    def setup(self):
        command = [self.root / "scripts/setup", "--no-dev"]
        return subprocess.run(command, env=self.env, capture_output=True, text=True)

    def torch(self):
        done = self.setup()
        assert done.returncode == 0, done.stderr
        ask = "import importlib.metadata as m, json; print(json.dumps(m.version('torch')))"
        return json.loads(subprocess.check_output([self.root / ".venv/bin/python", "-c", ask]))


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """A Python with pip and nothing else, as a rented machine's image has."""
    folder = tmp_path_factory.mktemp("image")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    return folder


@pytest.fixture
def clone(tmp_path, image, request):
    import uv

    if list(Path("/dev").glob("nvidia[0-9]*")):
        pytest.skip("the choice of torch depends on the GPU")
    return Clone(tmp_path, image, getattr(request, "param", True) and uv.find_uv_bin())


@pytest.mark.parametrize("clone", [True, False], indirect=True)
@pytest.mark.slow
def test_with_no_gpu_it_takes_the_cpu_build_from_pips_links_once(clone):
    assert clone.torch() == "2.13.0+cpu"
    assert clone.setup().stderr == ""


@pytest.mark.parametrize("is_installed", [True, False])
@pytest.mark.slow
def test_a_constraint_may_pin_a_local_pre_release(clone, is_installed):
    version = "2.9.0a0+145a3a7.nv25.10"
    (pins := clone.image / "constraint.txt").write_text(f"torch=={version}\n")
    clone.env["PIP_CONSTRAINT"] = str(pins)
    if is_installed:
        clone.give_the_image_torch(version)
    else:
        wheel(clone.wheels, "torch", version, {"torch.py": TORCH})
    assert clone.torch() == version


@pytest.mark.slow
def test_health_installs_no_torch_and_a_later_run_adds_it(clone):
    for name in install.FOR_HEALTH:
        wheel(clone.wheels, name.replace("-", "_"), "1")
    packages = clone.root.glob
    done = subprocess.run(
        [clone.root / "scripts/run", "health"], env=clone.env, capture_output=True
    )
    assert b"what `rlperf health` needs" in done.stderr
    assert (len(list(packages(".venv/**/typer-*"))), list(packages(".venv/**/torch*"))) == (1, [])
    assert clone.torch() == "2.13.0+cpu"
    again = subprocess.run(
        [clone.root / "scripts/run", "health"], env=clone.env, capture_output=True
    )
    assert b"Installing" not in again.stderr


@pytest.mark.fresh
def test_health_imports_only_what_its_install_has_and_other_commands_say_so(machine):
    """The libraries that the small install leaves out are hidden from this one."""
    needed, waiting = {"rlperf"}, list(install.FOR_HEALTH)
    while waiting:
        needed.add(name := canonicalize_name(waiting.pop()))
        more = map(Requirement, metadata.requires(name) or ())
        waiting += [x.name for x in more if not x.marker or x.marker.evaluate({"extra": ""})]
    hidden = [
        module
        for module, packages in metadata.packages_distributions().items()
        if needed.isdisjoint(map(canonicalize_name, packages))
    ]
    machine.simulate("h100", cuda=False)
    (machine.folder / "small.py").write_text(
        f"import sys\nsys.modules.update(dict.fromkeys({hidden}))\n"
        "from rlperf_core.cli.app import main\nmain()"
    )

    def small(*arguments):
        command = [sys.executable, "small.py", *arguments]
        return subprocess.run(command, cwd=machine.folder, env=machine.env, capture_output=True)

    assert small("health", "--prometheus", "h.prom", "--json", "h.json").stdout.startswith(b"PASS")
    done = small("run")
    assert (done.returncode, b"scripts/setup --no-dev`" in done.stderr) == (3, True)


@pytest.mark.slow
def test_an_images_torch_that_does_not_work_is_not_kept(clone):
    clone.give_the_image_torch("2.8.0", "raise OSError('libcudnn')")
    assert clone.torch() == "2.13.0+cpu"


def test_an_unsupported_python_is_refused_before_anything_starts(tmp_path):
    (python := tmp_path / "python").write_text(
        '#!/bin/sh\n[ "$1" = --version ] && echo Python 3.14.0'
    )
    python.chmod(0o755)
    environment = os.environ | {"PYTHON": str(python)}
    done = subprocess.run([SCRIPTS / "setup"], env=environment, capture_output=True, text=True)
    assert done.returncode == 2
    assert "3.11, 3.12 or 3.13, and found Python 3.14.0" in done.stderr
