"""Files, row formats, tokenizing, order and planning."""
