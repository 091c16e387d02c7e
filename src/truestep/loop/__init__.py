"""The one training loop, and what users hand to it."""
