"""The commands. Each imports the heavy modules only once its flags have parsed."""
