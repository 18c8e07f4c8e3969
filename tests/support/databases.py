"""Empty databases of Prefect and MLflow. Their migrations take seconds, so each is made once."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

_CACHE = Path(__file__).parents[2] / ".simulation_cache"
_MAKING = {
    "prefect": "import asyncio, prefect.server.database as d\n"
    "asyncio.run(d.provide_database_interface().create_db())",
    "mlflow": "import sqlalchemy, mlflow.store.db.utils as d\n"
    "d._initialize_tables(sqlalchemy.create_engine('sqlite:///mlflow.db'))",
}


def put_empty(service, folder):
    """Give a folder the service's database, unless it has one."""
    if (target := folder / f"{service}.db").exists():
        return
    empty = _CACHE / f"{service}-{importlib.metadata.version(service)}.db"
    _CACHE.mkdir(exist_ok=True)
    with FileLock(f"{empty}.lock"):
        if not empty.exists():
            with tempfile.TemporaryDirectory(dir=_CACHE) as draft:
                environment = os.environ | {"PREFECT_HOME": draft}
                making = [sys.executable, "-c", _MAKING[service]]
                subprocess.run(making, cwd=draft, env=environment, check=True)
                Path(draft, target.name).replace(empty)
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    shutil.copy(empty, target)
