"""Loading, packed attention and heads for Hugging Face models."""
