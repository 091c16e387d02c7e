"""Typed, frozen settings, and the sources that resolve into them."""
