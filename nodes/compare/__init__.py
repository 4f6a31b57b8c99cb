"""Compare: run a user's workflow as plain ComfyUI, with Quickstep and with faster settings, and show the results."""
