"""Backbones: loading a model, finding its layers and pooling them."""
