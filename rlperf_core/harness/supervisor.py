"""Runs one attempt at one benchmark in a child process, and survives whatever it does."""

import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

from rlperf_core.hardware.telemetry import recording
from rlperf_core.harness.benchmark import Benchmark, Context
from rlperf_core.harness.child import Job
from rlperf_core.privacy import redact, redact_within
from rlperf_core.processes import owned, python_module
from rlperf_core.records.results import BenchmarkResult, Failure

_LOG_END_BYTES = 100_000
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# These would change what is measured: FP32 would silently be TF32, and launches would block.
_DISTORTING = ("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "NVIDIA_TF32_OVERRIDE", "CUDA_LAUNCH_BLOCKING")


class _Output(threading.Thread):
    """Drains a pipe, keeping only its start and its end."""

    def __init__(self, pipe: IO[bytes]) -> None:
        super().__init__(daemon=True)
        self._pipe, self._head, self._tail, self._size = pipe, b"", b"", 0

    def run(self) -> None:
        with self._pipe:
            while chunk := os.read(self._pipe.fileno(), 1 << 16):
                self._size += len(chunk)
                room = _LOG_END_BYTES - len(self._head)
                self._head += chunk[:room]
                self._tail = (self._tail + chunk[room:])[-_LOG_END_BYTES:]

    def text(self) -> str:
        self.join(2)
        dropped = self._size - len(self._head) - len(self._tail)
        gap = f"\n[… {dropped:,} bytes left out …]\n".encode() if dropped else b""
        return redact((self._head + gap + self._tail).decode(errors="replace"))


def blank_result(benchmark: Benchmark, context: Context) -> BenchmarkResult:
    """The result of a benchmark that has not run."""
    return BenchmarkResult(
        name=benchmark.name,
        status="skipped",
        stage=benchmark.stage,
        version=benchmark.version,
        parameters=redact_within(benchmark.parameters()),
        key=benchmark.key(),
        gpu=benchmark.gpu,
        threads=benchmark.thread_count(context),
    )


def attempt(benchmark: Benchmark, context: Context, timeout: float) -> tuple[BenchmarkResult, str]:
    """The result, which keeps any figures that were finished before a failure, and the log."""
    context.scratch.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f"{benchmark.name}-", dir=context.scratch))
    try:
        return _attempt(benchmark, context.model_copy(update={"scratch": scratch}), timeout)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _attempt(benchmark: Benchmark, context: Context, timeout: float) -> tuple[BenchmarkResult, str]:
    with recording(context.hardware.cpu.allowed, context.hardware.gpu(benchmark.gpu)) as recorder:
        job = Job(
            benchmark=f"{type(benchmark).__module__}:{type(benchmark).__qualname__}",
            parameters=benchmark.model_dump(mode="json"),
            context=context,
            began=recorder.began,
            bell=recorder.bell,
        )
        code, log = _run_child(job, _environment(benchmark, context), timeout)
    result = blank_result(benchmark, context)
    result.seconds = round(time.monotonic() - recorder.began, 2)
    result.telemetry = recorder.telemetry
    if job.output.exists():
        produced = BenchmarkResult.model_validate_json(job.output.read_bytes())
        result.measurements, result.curves = produced.measurements, produced.curves
    for figure in result.measurements.values():
        recorder.annotate(figure, benchmark.alone_on_gpu)
    if code == 0 and (context.scratch / "done").exists():
        result.status = "ok"
    else:
        failure = _failure(code, context.scratch / "failure.json", log, timeout)
        result.status, result.reason, result.failures = "failed", failure.message, [failure]
    return result, log


def _run_child(job: Job, environment: dict[str, str], timeout: float) -> tuple[int | None, str]:
    (file := job.context.scratch / "job.json").write_text(job.model_dump_json())
    command = python_module("rlperf_core.harness.child", file)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "pass_fds": [job.bell]}
    with owned(command, env=environment, **pipes) as child:
        assert child.stdout is not None
        output = _Output(child.stdout)
        output.start()
        try:
            code: int | None = child.wait(timeout)
        except subprocess.TimeoutExpired:
            code = None
            child.send_signal(signal.SIGUSR1)
            time.sleep(0.2)
    return code, output.text()


def _environment(benchmark: Benchmark, context: Context) -> dict[str, str]:
    gpu = context.hardware.gpu(benchmark.gpu)
    environment = {name: value for name, value in os.environ.items() if name not in _DISTORTING}
    if not benchmark.sees_every_gpu:
        # By UUID, because CUDA's numbering need not be NVML's.
        device = (gpu.mig_uuid or gpu.uuid or str(gpu.index)) if gpu else ""
        environment |= {"CUDA_VISIBLE_DEVICES": device, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return {
        **environment,
        **dict.fromkeys(_THREAD_VARIABLES, str(benchmark.thread_count(context))),
        "PYTHONHASHSEED": str(benchmark.seed),
        "PYTHONUNBUFFERED": "1",
    }


def _failure(code: int | None, report: Path, log: str, timeout: float) -> Failure:
    with suppress(OSError, ValueError):
        failure = Failure.model_validate_json(report.read_bytes())
        failure.message = redact(failure.message)
        failure.traceback = redact(failure.traceback or "")
        return failure
    tail = log[-4000:] or None
    if code is None:
        advice = "If the machine is only slow, raise `timeout`"
        return Failure(
            kind="timeout", message=f"no result in {timeout:g} s. {advice}", traceback=tail
        )
    failure = death(code)
    failure.traceback = tail
    return failure


def death(code: int) -> Failure:
    """What a process's exit code says, when the process said nothing itself."""
    if code == -signal.SIGKILL:
        message = "killed, most likely for lack of memory. Free some, or lower the benchmark's size"
        return Failure(kind="memory", message=message)
    if code == -signal.SIGBUS:
        message = "died of SIGBUS, most likely from a full /dev/shm. Raise it (docker --shm-size)"
        return Failure(kind="memory", message=message)
    if code < 0:
        return Failure(kind="crash", message=f"died of signal {-code} ({signal.strsignal(-code)})")
    return Failure(kind="crash", message=f"exited with code {code} and no result")
