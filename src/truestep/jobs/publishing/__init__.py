"""A final model for others: its card, and its upload to the Hub."""
