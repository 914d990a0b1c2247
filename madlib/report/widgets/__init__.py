"""The explorer and the run browser."""
