"""Logging and helper threads, for the runtime and the back ends alike."""
