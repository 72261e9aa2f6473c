"""The link head."""
