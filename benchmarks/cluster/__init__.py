"""Real launches and faults, on hosts made of network namespaces."""
