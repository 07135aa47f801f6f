"""Extraction: one pass of a dataset through a backbone, into a cache."""
