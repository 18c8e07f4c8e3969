"""Starting flows: once from the command line, or for as long as `rlperf serve` runs."""

from rlperf_core.privacy import opt_out_of_telemetry

opt_out_of_telemetry()
