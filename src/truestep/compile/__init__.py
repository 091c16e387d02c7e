"""What to compile, whether it pays, and what happened."""
