"""The node's `attention` setting: time and check this machine's attention kernels, and run the best."""
