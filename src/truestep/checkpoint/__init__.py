"""One on-disk format for every engine."""
