"""The prologue's reference, cases and workloads."""
