"""Images: from what a row names to pixels, and to the tokens that stand for them."""
