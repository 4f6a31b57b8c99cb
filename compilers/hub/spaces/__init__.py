"""Packages that other tools made."""
