"""Which examples go into which step, rank and micro-batch."""
