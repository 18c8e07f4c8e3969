"""Runs a module as `python -m` does: `python -m rlperf_core.quick_start MODULE [ARGUMENT ...]`.

It is for processes whose start is mostly imports. Those make little garbage, and looking for it
takes a fifth of their time.
"""

import gc
import runpy
import sys


def collect_rarely() -> None:
    gc.set_threshold(500_000, 20, 20)


if __name__ == "__main__":
    collect_rarely()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
