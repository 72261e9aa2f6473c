"""Tables and their optimisers: shared, sharded or on a device. Nothing else writes a parameter."""
