"""The step on a GPU. It is ordinary PyTorch on static shapes, so it runs on the CPU too."""
