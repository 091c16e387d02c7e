"""Where steps come from: windows, a rank's share, evaluation."""
