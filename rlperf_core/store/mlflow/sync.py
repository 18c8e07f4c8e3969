"""The process that talks to MLflow. Its argument is the home, and each line of input a request."""

import os
import sys
from pathlib import Path

from filelock import FileLock

from rlperf_core.home import Home
from rlperf_core.store.local import Records
from rlperf_core.store.mlflow.client import Store
from rlperf_core.store.mlflow.pull import Pull, follow_deletions
from rlperf_core.store.mlflow.push import forget_lost, push
from rlperf_core.store.mlflow.tracking import Reply, SyncRequest


def _answer(records: Records, request: SyncRequest) -> Reply:
    store, rows = Store(records.home, request.experiment), records.rows(with_answers=True)
    own = store.own(rows)
    if forget_lost(store, records, [row for row in rows if row.id in own]):
        own = store.own(rows := records.rows(with_answers=True))
    if follow_deletions(store, records, [row for row in rows if row.id in own], request):
        rows = records.rows(with_answers=True)
    reply = push(store, records, rows, own, request)
    if request.machine:
        Pull(store, records).history(request.machine, request.gpus)
    if request.survey:
        Pull(store, records).survey()
    return reply


def main() -> None:
    # A reply is a line on standard output, so MLflow's own chatter has to go elsewhere. The pipe
    # closes only when this process does, after any traceback.
    records, replies = Records(Home(Path(sys.argv[1]))), os.dup(1)
    os.dup2(2, 1)
    for line in sys.stdin:
        # Two processes can neither create the database at once, nor be trusted to publish once.
        with FileLock(records.home.store_lock):
            reply = _answer(records, SyncRequest.model_validate_json(line))
        with os.fdopen(replies, "w", encoding="utf-8", closefd=False) as pipe:
            print(reply.model_dump_json(), file=pipe)


if __name__ == "__main__":
    main()
