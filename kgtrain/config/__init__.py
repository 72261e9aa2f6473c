"""Typed settings, what goes together, recipes, and the cost model."""
