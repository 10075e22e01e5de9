"""References, checks and workloads for jagged tensors."""
