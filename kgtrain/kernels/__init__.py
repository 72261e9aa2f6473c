"""The mathematics: plain formulas here, and the same fused in `cpu` and `cuda`."""
