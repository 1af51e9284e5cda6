"""Grids of runs, each in a fresh process."""
