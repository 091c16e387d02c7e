"""From a job's settings to a finished folder: its data, its models, its memory, and its run."""
