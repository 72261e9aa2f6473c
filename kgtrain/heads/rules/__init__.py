"""Rules, which are counted and not trained: their graph, their mining, and their evidence."""
