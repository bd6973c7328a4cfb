"""The reference engine: the installed libraries, run without weights or a GPU."""
