"""`truestep verify`: a few steps on the requested layout, against a plain reference."""
