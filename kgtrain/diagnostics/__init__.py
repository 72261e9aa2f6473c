"""The variance of gradients: measuring it, and what to do about it."""
