"""The same step on every layout, and a resume anywhere."""
