"""The boundary to ComfyUI: `names.py` checks what we use of it, and `net.py` catches what we would throw at it."""
