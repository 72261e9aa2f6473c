"""What every package needs: errors, arrays, files, the machine, and the score models."""
