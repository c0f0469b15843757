"""Runs compared with each other, as tables and plots."""
