"""Prefect's server and its API."""

from rlperf_core.privacy import opt_out_of_telemetry

opt_out_of_telemetry()
