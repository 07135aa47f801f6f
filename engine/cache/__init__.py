"""The cache: every layer's pooled features, in Zarr."""
