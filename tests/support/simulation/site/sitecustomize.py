"""Python runs this in every process that has this folder on its path."""

import warm.descendant  # noqa: F401
from simulation import hooks

hooks.install()
