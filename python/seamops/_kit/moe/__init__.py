"""References, checks and workloads for MoE routing."""
