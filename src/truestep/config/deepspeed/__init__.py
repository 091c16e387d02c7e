"""DeepSpeed's config files, as truestep's settings."""
