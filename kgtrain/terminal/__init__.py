"""What people see: notes, progress and tables."""
