"""Putting a fitted probe to use: on new inputs, as a torch layer, or as a program of its own."""
