"""The process in which compilers run."""
