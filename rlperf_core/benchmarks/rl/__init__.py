"""RL training throughput."""
