"""Commands that look at data, and need no model."""
