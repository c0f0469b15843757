"""Metrics and their intervals, on plain labels and arrays."""
