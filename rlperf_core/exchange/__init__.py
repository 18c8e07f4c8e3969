"""Other tools' files: importing them, checking a table, and exporting our own results."""
