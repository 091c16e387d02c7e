"""Determined's DeepSpeed Trainer API, over the one loop."""
