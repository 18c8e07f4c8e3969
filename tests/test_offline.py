"""scripts/pack, and the command that it leaves in the folder. No wheel is fetched here."""

import ast
import os
import platform
import runpy
import shutil
import subprocess
import sys
import venv
import zipfile
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import grimp
import pytest

ROOT = Path(__file__).parent.parent
pack = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/pack.py")))
run = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/offline/run.py")))
HERE = pack.Target(f"3.{sys.version_info.minor}", platform.machine())

# What needs a library that is left out on purpose. A node never gets there.
NOT_ON_A_NODE = {
    "prefect": ("launching", "orchestration", "flows", "tasks"),
    "httpx": ("orchestration",),
    "mlflow": ("store.mlflow",),
    "pandas": ("exchange.exporting", "exchange.tables.grids", "exchange.tables.dates"),
    "pyarrow": ("exchange.tables.grids",),
    "dateparser": ("exchange.tables.dates",),
    "warp": ("benchmarks.physics.warp", "benchmarks.rl.learners.warp_cheetahs"),
    "mujoco_warp": ("benchmarks.physics.warp", "benchmarks.rl.learners.warp_cheetahs"),
    "sample_factory": ("benchmarks.envs.sample_factory_script",),
}


def plan(*without):
    return pack.plan(HERE, set(without), pack.installed_needs)


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def test_every_library_that_a_node_imports_is_packed_or_comes_with_torch():
    graph = grimp.build_graph(
        "rlperf_core",
        include_external_packages=True,
        exclude_type_checking_imports=True,
        cache_dir=None,
    )
    imported = {
        library
        for library in graph.modules
        for user in graph.find_modules_that_directly_import(library)
        if not user.removeprefix("rlperf_core.").startswith(NOT_ON_A_NODE.get(library, ()))
    }
    support = ROOT / "tests/support"
    files = [ROOT / name for name in pack.TEST_FILES if name.endswith(".py")]
    files += (support / "simulation").glob("*.py")
    for file in files:  # It grows by the helpers that they import.
        for name in imports_of(file):
            helper = support / f"{name}.py"
            if not helper.exists():
                imported.add(name)
            elif helper not in files:
                files.append(helper)
    libraries = {name.partition(".")[0] for name in imported} - sys.stdlib_module_names
    libraries -= {"rlperf_core", "simulation", "warm"}
    assert {"matplotlib", "scipy", "cv2", "hypothesis", "torch"} <= libraries

    chosen, providers = plan(), metadata.packages_distributions()
    there = {*chosen.packed, *map(pack.name_of, chosen.borrowed)}
    assert not {name for name in libraries if there.isdisjoint(map(pack.name_of, providers[name]))}


def test_services_and_torch_stay_behind_and_the_rest_is_pinned():
    chosen = plan()
    services = {"prefect", "mlflow", "sqlalchemy", "fastapi", "pandas", "pyarrow", "av"}
    of_torch = {"torch", "torchvision", *map(pack.name_of, metadata.requires("torch"))}
    assert (services | of_torch - {"optree", "pyyaml"}).isdisjoint(chosen.packed)  # Its extras.
    assert set(chosen.spare) == {"filelock", "jinja2", "markupsafe", "typing-extensions"}
    assert {*chosen.packed, *chosen.spare} <= pack.pins().keys()


def test_without_also_leaves_out_what_only_that_package_needs():
    chosen = plan("envpool", "jinja2")
    assert {"envpool", "envpool-assets", "dm-env"}.isdisjoint(chosen.packed)
    assert {"gymnasium", "matplotlib"} <= set(chosen.packed)
    assert "jinja2" not in chosen.spare
    assert {"envpool", "jinja2"} <= set(map(pack.name_of, chosen.borrowed))


@pytest.mark.parametrize(
    ("python", "arch", "wanted"),
    [("3.12", "x86_64", {"old"}), ("3.13", "x86_64", set()), ("3.13", "aarch64", {"arm"})],
)
def test_markers_are_read_for_the_node_and_torch_is_never_fetched(python, arch, wanted):
    needs = {
        "a": ['old; python_version < "3.13"', 'arm; platform_machine == "aarch64"', "b", "torch>2"],
        "b": ["a[fast]", "torch<3"],
        **{name: [] for name in ("old", "arm", "c")},
    }
    needs["a"] += ['c; extra == "fast"', 'd; extra == "docs"']
    found = pack.walk(["a"], pack.Target(python, arch), {"torch"}, needs.__getitem__)
    assert found.keys() == {"a", "b", "c", "torch", *wanted}
    assert found["torch"] == ">2,<3"


def write_wheel(folder, tag, files=()):
    files = dict.fromkeys(files, "") | {
        "demo-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: demo\nVersion: 1\n",
        "demo-1.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    with zipfile.ZipFile(wheel := folder / f"demo-1-{tag}.whl", "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
        archive.writestr("demo-1.dist-info/RECORD", "".join(f"{name},,\n" for name in files))
    return wheel


@pytest.mark.slow
def test_a_wheel_for_the_packing_python_is_not_passed_off_as_the_nodes(tmp_path, monkeypatch):
    python = f"cp3{sys.version_info.minor}"
    write_wheel(tmp_path, f"{python}-{python}-manylinux2014_{HERE.arch}")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    with pytest.raises(pack.PackError, match=r"demo==1 has no wheel for Python 3\.99"):
        pack.fetch("demo==1", pack.Target("3.99", HERE.arch), tmp_path / "out")


def test_a_trimmed_wheel_keeps_the_task_lists_and_records_only_what_it_has(tmp_path):
    kept = ["demo/__init__.py", "demo/assets/metadata/tasks.json"]
    wheel = write_wheel(tmp_path, "py3-none-any", [*kept, "demo/assets/hand.stl"])
    pack.trim(wheel, pack.TRIMMED["envpool-assets-mujoco-large"])
    with zipfile.ZipFile(wheel) as archive:
        assert [name for name in archive.namelist() if name.startswith("demo/")] == kept
        assert b"hand.stl" not in archive.read("demo-1.dist-info/RECORD")
    assert pack.header(wheel, "Name") == ["demo"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["."], "was not made by scripts/pack"),
        (["notes.txt"], "was not made by scripts/pack"),
        (["new", "--python", "3.10"], "rlperf needs >=3.11"),
        (["new", "--python", "python3"], "such as 3.12"),
        (["new", "--without", "envpol"], "has no envpol"),
    ],
)
def test_pack_refuses_before_it_writes(tmp_path, arguments, message):
    (notes := tmp_path / "notes.txt").write_text("mine")
    command = [sys.executable, ROOT / "scripts/pack.py", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2
    assert message in done.stderr
    assert list(tmp_path.iterdir()) == [notes]
    assert notes.read_text() == "mine"


@pytest.mark.parametrize(
    ("packed_for", "python", "code", "message"),
    [
        ("3.99", sys.executable, 2, f"is Python {HERE.python} on"),
        (HERE.python, "bare/bin/python", 2, "has no torch"),
        (HERE.python, "nowhere", 2, "does not start"),
        (HERE.python, sys.executable, 3, "rlperf-pack.json"),  # A copy that was cut short.
    ],
    ids=["version", "torch", "interpreter", "incomplete"],
)
def test_run_refuses_before_it_installs(tmp_path, packed_for, python, code, message):
    folder = shutil.copytree(ROOT / "scripts/offline", tmp_path / "a folder")
    (folder / "target").write_text(f"Python {packed_for} on {HERE.arch}\n")
    venv.create(tmp_path / "bare", symlinks=True)
    environment = {"PATH": os.environ["PATH"], "PYTHON": python}
    done = subprocess.run(
        [folder / "run"], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == code
    assert message in done.stderr
    assert not (folder / "installed").exists()


@pytest.mark.parametrize(
    ("health", "measure", "export", "tests", "code"),
    [
        (0, 0, 0, 0, 0),
        (1, 3, 0, 0, 1),
        (0, 1, 0, 1, 1),
        (0, 0, 0, 1, 3),
        (0, 0, 2, 0, 3),
        (3, 0, 0, 0, 3),
        (0, -9, 0, 0, 3),
    ],
)
def test_only_health_and_measure_can_fail_the_node(health, measure, export, tests, code):
    assert run.exit_code(health, measure, export, tests) == code


def test_a_step_that_fails_is_shown_and_logged(tmp_path, capfd):
    log = tmp_path / "health.log"
    assert run.step(log, "sh", "-c", "echo out; echo error >&2; exit 3") == 3
    assert log.read_text() == "out\nerror\n"
    assert capfd.readouterr().out == "\n== health\nout\nerror\n"
