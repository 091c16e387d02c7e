"""DeepSpeed. No other package imports it."""
