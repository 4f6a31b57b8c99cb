"""Passes for the operators of comfy_kitchen, which is ComfyUI's library of kernels."""
