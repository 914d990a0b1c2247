"""Figures, and the runner that executes the notebooks."""
