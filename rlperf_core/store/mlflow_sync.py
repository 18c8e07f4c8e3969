"""The process that talks to MLflow. Its argument is the home, and each line of input a request."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Run, ViewType
from mlflow.exceptions import MlflowException

from rlperf_core.errors import UsageError
from rlperf_core.home import Home
from rlperf_core.records.ab import AB
from rlperf_core.records.run import Record, Tracking
from rlperf_core.records.summary import Summary
from rlperf_core.store import home_database
from rlperf_core.store import mlflow_entities as entities
from rlperf_core.store.local import DESCRIPTION, RECORD, SUMMARY, Records, parse_record
from rlperf_core.store.tracking import HOME_URI, Request, is_up, uri_label

# The newest runs show the noise, and name the runs that show their baselines. Those of format 1
# name none, so the first since a decision come too. That keeps a first sync short among thousands.
_NEWEST, _OLDEST, _FROM_OTHERS = 40, 20, 20
_PROFILES = ("quick", "standard", "full", "burn", "imported")


def _quoted(text: str) -> str:
    """MLflow's filters have no escapes, so quotes become wildcards, and callers compare again."""
    return "'" + "".join("_" if c in "'\"\\`" else c for c in text) + "'"


def _home_client(home: Home) -> MlflowClient:
    home_database.relocate(home)
    try:
        return MlflowClient(home.tracking_uri)
    except MlflowException as error:
        if "out-of-date database schema" not in str(error):
            raise
    home_database.migrate(home)
    return MlflowClient(home.tracking_uri)


class Sync:
    def __init__(self, home: Home, request: Request) -> None:
        self._request, self._records, self._label = request, Records(home), uri_label(home)
        self._client = (
            _home_client(home) if self._label == HOME_URI else MlflowClient(home.tracking_uri)
        )
        self._experiment = self._open_experiment(home)

    def _open_experiment(self, home: Home) -> str:
        name = self._request.experiment
        if (found := self._client.get_experiment_by_name(name)) is None:
            served = home.tracking_uri.startswith(("http", "databricks"))
            try:
                return str(
                    self._client.create_experiment(
                        name, None if served else home.artifacts.as_uri()
                    )
                )
            except MlflowException:  # Another machine may have just made it.
                if (found := self._client.get_experiment_by_name(name)) is None:
                    raise
        if found.lifecycle_stage == "deleted":
            sys.exit(f"The experiment '{name}' was deleted. Restore it, or set `experiment`.")
        return str(found.experiment_id)

    def _search(
        self, where: str, most: int, order: str = "DESC", view: int = ViewType.ACTIVE_ONLY
    ) -> list[Run]:
        order_by = [f"attributes.start_time {order}"]
        return list(self._client.search_runs([self._experiment], where, view, most, order_by))

    def push(self) -> None:
        for summary in self._records.everything():
            known = summary.tracking
            if summary.finished and known is None:
                self._publish(self._records.load(summary.id))
            elif (
                known
                and known.uri == self._label
                and not known.deleted
                and known.decisions < len(summary.decisions)
            ):
                self._upload(self._records.load(summary.id), known.run_id, known.experiment_id)

    def _publish(self, record: Record) -> None:
        # An earlier try may have died half way. Its run is completed, not made again.
        earlier = self._with_id(record.id)
        run = (
            earlier[0]
            if earlier
            else self._client.create_run(
                self._experiment,
                start_time=int(record.started.timestamp() * 1000),
                tags={"rlperf.id": record.id},
                run_name=entities.run_name(record),
            )
        )
        self._client.log_batch(run.info.run_id, entities.metrics(record), entities.params(record))
        self._upload(record, run.info.run_id, self._experiment)

    def _upload(self, record: Record, run_id: str, experiment: str) -> None:
        record.tracking = Tracking(
            uri=self._label,
            experiment_id=experiment,
            run_id=run_id,
            decisions=len(record.decisions),
        )
        folder = self._records.folder(record.id)
        with tempfile.TemporaryDirectory() as draft:
            unwanted = shutil.ignore_patterns(SUMMARY, DESCRIPTION, ".*")
            shutil.copytree(folder, draft, ignore=unwanted, dirs_exist_ok=True)
            Path(draft, RECORD).write_text(record.model_dump_json())
            self._client.log_artifacts(run_id, draft)
        description = (folder / DESCRIPTION).read_text() if (folder / DESCRIPTION).exists() else ""
        self._client.log_batch(run_id, tags=entities.tags(record, description))
        status = "FAILED" if record.verdict in ("fail", "error") else "FINISHED"
        ended = int((record.finished or record.started).timestamp() * 1000)
        self._client.set_terminated(run_id, status, ended)
        self._records.save(record)

    def _wanted(self, machine: str) -> Iterator[Run]:
        ours = f"tags.machine LIKE {_quoted(machine)}"
        for profile in _PROFILES:
            yield from self._search(f"{ours} AND tags.profile = '{profile}'", _NEWEST)
        decided = self._search(f"{ours} AND tags.`rlperf.decisions` != '0'", _NEWEST)
        yield from decided
        since = decided[0].info.start_time if decided else 0
        measured = f"tags.profile != '{AB}'"
        first = f"{ours} AND {measured} AND attributes.start_time >= {since}"
        yield from self._search(first, _OLDEST, "ASC")
        for gpu in self._request.gpus:
            yield from self._search(
                f"tags.gpu LIKE {_quoted(gpu)} AND {measured} AND tags.verdict != 'fail'",
                _FROM_OTHERS,
            )

    def pull(self, machine: str) -> None:
        have = {summary.id: summary for summary in self._records.everything()}
        named = self._bring(self._wanted(machine), have)
        missing = (run_id for run_id in sorted(named) if run_id not in have)
        self._bring((run for run_id in missing for run in self._with_id(run_id)), have)
        self._follow_deletions(machine, have.values())

    def _with_id(self, run_id: str) -> list[Run]:
        return self._search(f"tags.`rlperf.id` = {_quoted(run_id)}", 1)

    def _bring(self, runs: Iterable[Run], have: dict[str, Summary]) -> set[str]:
        """Fetch those that the home lacks. Returns the runs that show their baselines."""
        named: set[str] = set()
        for run in runs:
            run_id = run.data.tags.get("rlperf.id")
            decisions = int(run.data.tags.get("rlperf.decisions", "0"))
            if run_id and (run_id not in have or len(have[run_id].decisions) < decisions):
                try:
                    record = self._fetch(run)
                    have[run_id] = Summary.of(record)
                    named.update(record.references)
                except (UsageError, MlflowException, OSError) as error:
                    if not is_up(self._client.tracking_uri):  # Or each run would wait in turn.
                        raise
                    print(f"Leaving out MLflow run {run.info.run_id}: {error}")
        return named

    def _follow_deletions(self, machine: str, runs: Iterable[Summary]) -> None:
        where = f"tags.machine LIKE {_quoted(machine)}"
        deleted = {run.info.run_id for run in self._search(where, 1000, view=ViewType.DELETED_ONLY)}
        for summary in runs:
            known = summary.tracking
            if not known or summary.machine != machine:
                continue
            is_here = (known.uri, known.experiment_id) == (self._label, self._experiment)
            if is_here and known.deleted != (known.run_id in deleted):
                record = self._records.load(summary.id)
                record.tracking = known.model_copy(update={"deleted": not known.deleted})
                self._records.save(record)

    def _fetch(self, run: Run) -> Record:
        with tempfile.TemporaryDirectory() as folder:
            file = self._client.download_artifacts(run.info.run_id, RECORD, folder)
            record = parse_record(Path(file).read_bytes(), RECORD)
        record.tracking = Tracking(
            uri=self._label,
            experiment_id=self._experiment,
            run_id=run.info.run_id,
            decisions=len(record.decisions),
        )
        self._records.save(record)
        return record


def main() -> None:
    # A reply is a line on standard output, so MLflow's own chatter has to go elsewhere. The pipe
    # closes only when this process does, after any traceback.
    home, replies = Home(Path(sys.argv[1])), os.dup(1)
    os.dup2(2, 1)
    for line in sys.stdin:
        request = Request.model_validate_json(line)
        # Two processes can neither create the database at once, nor be trusted to publish once.
        with FileLock(home.root / ".mlflow.lock"):
            sync = Sync(home, request)
            sync.push()
            if request.machine:
                sync.pull(request.machine)
        os.write(replies, b"done\n")


if __name__ == "__main__":
    main()
