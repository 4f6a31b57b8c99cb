"""A program and its sizes."""
