"""The commands. `commands` has their flags, and the other modules load once those have parsed."""
