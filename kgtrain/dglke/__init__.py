"""DGL-KE's commands, flags, folders and log lines. No other package imports this one."""
