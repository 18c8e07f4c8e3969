"""Discovery of what a machine has, and telemetry of what it is doing."""
