"""Probes: linear classifiers fitted to cached features."""
