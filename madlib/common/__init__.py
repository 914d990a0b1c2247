"""Errors, safe saving, shipped files and the hub."""
