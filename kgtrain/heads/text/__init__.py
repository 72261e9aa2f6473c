"""The retrieval head."""
