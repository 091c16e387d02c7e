"""What a run leaves: its folder, metrics, curves and display."""
