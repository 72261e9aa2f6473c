"""Starting a job's ranks on several hosts, and leaving none behind."""
