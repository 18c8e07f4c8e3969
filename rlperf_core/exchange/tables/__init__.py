"""All that decides how a table is read, and the check of its newest row."""
