"""Starting ranks, and running as one."""
