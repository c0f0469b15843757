"""Metrics and their intervals, scoring a model, and a test's files and pages."""
