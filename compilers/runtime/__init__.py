"""Answer the block calls of one run, and report what happened."""
