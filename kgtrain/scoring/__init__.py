"""Scores, losses and penalties in plain PyTorch: the definitions that fused kernels must equal."""
