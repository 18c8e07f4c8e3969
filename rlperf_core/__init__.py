"""Health checks, benchmarks and regression verdicts for machines that train RL agents."""

__version__ = "0.2.0"
