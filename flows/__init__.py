"""Prefect flows, and the server that they run against."""

from rlperf_core.privacy import opt_out_of_telemetry

opt_out_of_telemetry()
