"""The noise of gradients: measuring it, reducing it, and what to do about it."""
