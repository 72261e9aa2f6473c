"""The training loop, the workers that run it, and their supervisor."""
