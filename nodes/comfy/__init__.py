"""All that leans on ComfyUI's internals. Read this folder against each new release."""
