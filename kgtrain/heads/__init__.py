"""Heads: the loss of a batch and its gradients. A head changes no parameter."""
