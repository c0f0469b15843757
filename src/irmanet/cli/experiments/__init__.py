"""Commands that train models, and compare and manage their runs."""
