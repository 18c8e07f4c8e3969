"""MuJoCo over a growing number of processes."""
