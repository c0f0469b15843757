"""Migrations of what format 1 stored."""
