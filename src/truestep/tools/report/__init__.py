"""Runs as one self-contained HTML page. Nothing here imports torch."""
