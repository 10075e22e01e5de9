"""Runs cases in worker processes, here or on another machine."""
