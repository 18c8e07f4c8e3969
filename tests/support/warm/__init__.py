"""Starts rlperf's Python processes as forks of interpreters that have done their imports.

Imports take most of a command's time. A fork has the real arguments, environment, folder, streams,
signals and exit code. But it is no child of the process that asked for it, it finds modules loaded
that it never imported, and it exits without taking them apart. A test to which that matters is
marked `fresh`.
"""

FOLDER = "WARM_INTERPRETERS"  # Without this variable, a process and all below it start afresh.
