"""The fast paths for a loss that calls its model on padded batches."""
