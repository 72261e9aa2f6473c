"""The ways to place a graph on parts. Flags are made from these, so nothing is imported."""

METHODS = ("random", "relation", "metis")
MOST_PARTS = 2**15 - 1  # a part's number is an int16
