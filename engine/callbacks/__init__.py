"""Monitors for other libraries' training loops. Each module imports its library."""
