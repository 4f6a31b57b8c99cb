"""What the tests, the demo and the benchmark share: a ComfyUI to run on, seeded models and a server client."""
