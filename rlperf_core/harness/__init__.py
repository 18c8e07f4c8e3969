"""The benchmark interface, sampling, the child process and its supervisor."""
