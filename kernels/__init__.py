"""Hot array operations."""
