"""Turn one call of a block into a trace: a program, and the guards under which it may stand for the block.

Tracing has four stages. The second and third happen together, during one run of the block's twin.

1. Setting up: `trace.py` copies the block (`twin.py`) and gives it fake tensors.
2. Following the Python: `python_monitor.py` hands each instruction to `frame_stack.py`, which asks
   `object_operations.py` what it does. What it reads ends up in `read_log.py`.
3. Recording the operators: `tracer.py` writes them down as a program.
4. Checking: before a trace is reused, `guards.py` repeats its look-ups.

`step.py` runs the second stage alone, on a whole model and its real tensors.
"""
