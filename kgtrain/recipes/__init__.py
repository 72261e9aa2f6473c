"""Recipes: the values of the settings that the user left alone."""
