"""Spare the garbage collector's passes while ComfyUI imports. The pack's `__init__` ends that."""

import gc

gc.disable()
