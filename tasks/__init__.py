"""Prefect tasks: thin wrappers that add retries and artifacts to the pipeline's steps."""
