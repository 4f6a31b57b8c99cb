"""Lazy, cached compilation of torch modules. It uses nothing of ComfyUI's, though some advice for users names it."""
