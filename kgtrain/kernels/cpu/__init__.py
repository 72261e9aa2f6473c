"""The plain formulas, fused in numba."""
