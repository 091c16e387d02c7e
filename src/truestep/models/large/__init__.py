"""Ways to hold a model that is too large as it is."""
