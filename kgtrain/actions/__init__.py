"""What the commands and the Python API both do, from checked arguments to a result."""
