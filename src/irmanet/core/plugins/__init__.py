"""Checking, building and fingerprinting the classes that a config names with ``_target_``."""
