"""The answers of similar queries: their search, their votes, and the folder that holds them."""
