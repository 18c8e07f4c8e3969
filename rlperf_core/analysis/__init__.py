"""Verdicts, causes and advice: pure functions of records and numbers."""
