"""Health checks, benchmarks and regression verdicts for machines that train RL agents."""

__version__ = "0.1.0"
