"""References, checks and workloads for Engram tables."""
