"""Commands that are built on the rest: export, verify, bench and report."""
