"""The run record and its parts. docs/records.md describes the format."""
