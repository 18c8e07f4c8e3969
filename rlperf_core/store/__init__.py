"""Where results live: local records, MLflow, and files from elsewhere."""
