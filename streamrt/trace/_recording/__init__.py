"""Writing the trace of a running program."""
