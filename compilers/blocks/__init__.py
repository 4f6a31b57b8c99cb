"""Read a block and its call."""
