"""Asynchronous streams and events for Python, on CUDA and on the CPU."""
