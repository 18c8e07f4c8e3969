"""The folders in which benchmarks keep their files while they run.

Runs with different machine locks can share a home. So a folder is locked for as long as it is in
use, and the kernel frees that lock however its run ends.
"""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


@contextmanager
def _locked(folder: Path, how: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def scratch_folder(parent: Path, name: str) -> Iterator[Path]:
    """Yield a new folder, which no other run removes, and remove it after the block."""
    parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        with ExitStack() as making:
            # Where the file system has no locks, `remove_abandoned` removes nothing.
            with suppress(OSError):
                making.enter_context(_locked(parent, fcntl.LOCK_SH))
            folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=parent))
            with suppress(OSError):
                held.enter_context(_locked(folder, fcntl.LOCK_SH))
        held.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


def remove_abandoned(parent: Path) -> None:
    """Remove the folders that killed runs left behind."""
    # The parent's lock keeps this away from a folder that is made, but not yet locked.
    with suppress(OSError), _locked(parent, fcntl.LOCK_EX):
        for folder in parent.iterdir():
            with suppress(OSError), _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                shutil.rmtree(folder, ignore_errors=True)
