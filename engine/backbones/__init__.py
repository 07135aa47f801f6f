"""Backbones: the models whose layers are probed.

A backbone goes through three steps, each with a folder:

1. `loading` builds the model that a spec names, and loads its weights. The result is a `Backbone`.
2. `tracing` runs it once on example inputs, to find its layers and choose their pooling: a `LayerPlan`.
3. `running` runs it on batches of real inputs, and returns each layer's pooled features.

In all three, a large model's weights stay in its checkpoint until they are used: see lazy_weights.py.
"""
