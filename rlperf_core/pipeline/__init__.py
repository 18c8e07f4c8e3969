"""A run from start to verdict, without Prefect. order.py lists its steps."""
