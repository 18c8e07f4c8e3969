"""Readers for other tools' output. Each `parse` gives nothing for a text that is not its tool's."""
