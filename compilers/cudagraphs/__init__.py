"""Capture and replay CUDA graphs."""
