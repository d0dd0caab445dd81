"""Passes over graphs: fusion, and lowering to a program that a device runs alone."""
