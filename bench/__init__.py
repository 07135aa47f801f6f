"""Benchmarks: workloads, peers and timing."""
