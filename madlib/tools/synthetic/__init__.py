"""Checkpoints with random weights, in the real layout."""
