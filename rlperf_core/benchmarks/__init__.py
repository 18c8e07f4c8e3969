"""The workloads. Importing a benchmark loads no heavy library; preparing it does."""
