"""Training the paper's backbones."""
