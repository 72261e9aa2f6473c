"""DGL-KE's commands."""
