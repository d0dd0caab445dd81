"""The commands that run compiled graphs on a stream."""
