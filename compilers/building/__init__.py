"""From a program to a package."""
