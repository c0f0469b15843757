"""Files to pixels and rows."""
