"""Keeping MLflow in step with the home, and serving its UI."""
