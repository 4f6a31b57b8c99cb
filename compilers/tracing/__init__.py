"""From a block to a program."""
