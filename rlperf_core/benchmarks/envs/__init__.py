"""Vectorised environments: Atari, and any Gymnasium or EnvPool id."""
