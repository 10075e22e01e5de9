"""`seamops bench`."""
