"""What memory a job takes on a rank, found without its weights or its hardware."""
