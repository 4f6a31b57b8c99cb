"""Lazy, cached compilation of torch modules. Nothing in this package knows ComfyUI."""
