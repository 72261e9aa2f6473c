"""kgtrain trains knowledge-graph embeddings. Its commands are public; its modules are private."""

__version__ = "0.1.0"
__all__ = ["__version__"]
