"""Choosing tokens: the slot cache, sampling, and their check."""
