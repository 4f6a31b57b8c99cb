"""Rewrite a program for a device."""
