"""A run from start to verdict, without Prefect. flows/ and `rlperf measure` both drive it."""
