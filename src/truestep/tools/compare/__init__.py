"""`truestep compare`: whether models are better than their base, on the same held-out rows."""
