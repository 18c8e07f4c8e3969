"""Python runs this in every process that has this folder on its path."""

from simulation import hooks

hooks.install()
