"""Compute, transfer, memory and disk."""
