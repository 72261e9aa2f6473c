"""Tables and their sparse optimiser. Nothing else writes a parameter."""
