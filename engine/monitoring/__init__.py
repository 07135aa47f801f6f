"""Probing a live model as it trains."""
