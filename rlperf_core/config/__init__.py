"""Profiles and rlperf.toml."""
