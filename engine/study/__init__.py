"""Studies: training backbones, and running a grid of them from one file."""
