"""Graphs of a user's own formulas and modules, which are made in the caller's process."""
