"""Puts a Python process on the simulated machine that its environment names."""

import ctypes
import importlib.machinery
import io
import os
import sys

from simulation import nvml, state

_REDIRECTED = (
    "/sys/bus/pci/",
    "/sys/class/dmi/",
    "/sys/class/infiniband",
    "/proc/cpuinfo",
    "/proc/stat",  # It stands still, so tests that run side by side are no contention.
    "/proc/uptime",
    "/proc/sys/kernel/random/boot_id",
    "/dev/kmsg",
)


def redirect_files(replace=setattr):
    """No mount, so no root: the functions that take a path are wrapped."""
    root = str(state.folder())

    def redirected(function):
        def call(path=".", *arguments, **options):
            if isinstance(path, str | os.PathLike) and os.fspath(path).startswith(_REDIRECTED):
                path = root + os.fspath(path)
            return function(path, *arguments, **options)

        return call

    for name in ("stat", "lstat", "readlink", "scandir", "listdir", "open"):
        replace(os, name, wrapped := redirected(plain := getattr(os, name)))
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if plain in able:
                able.add(wrapped)
    replace(io, "open", redirected(io.open))


def load_library(name):
    if state.read().get("starting") is None:
        raise OSError(f"{name}: cannot open shared object file")
    return nvml.Library()


def _run_pynvml(module, run):
    run(module)
    module.CDLL = load_library


def _run_torch(module, run):
    ctypes.CDLL(os.environ[state.BACKEND])  # First, for torch looks for a backend only once.
    run(module)
    from simulation import cuda

    cuda.install()


class _Importer:
    """Imports cost seconds, so the two modules are changed only when something asks for them."""

    def find_spec(self, name, path, target=None):
        if name == "torch" and not state.has_cuda(os.environ):
            return None
        runner = {"pynvml": _run_pynvml, "torch": _run_torch}.get(name)
        if not runner or not (spec := importlib.machinery.PathFinder.find_spec(name)):
            return None
        run = spec.loader.exec_module
        spec.loader.exec_module = lambda module: runner(module, run)
        return spec


def watch_imports():
    sys.meta_path.insert(0, _Importer())


def install():
    redirect_files()
    watch_imports()
    if pynvml := sys.modules.get("pynvml"):  # A warm interpreter has imported it already.
        pynvml.CDLL = load_library
