"""Datasets: where images come from, and how they become batches of pixels."""
