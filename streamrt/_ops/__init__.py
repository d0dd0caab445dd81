"""Operators: argument checks and launch plans, with no device code."""
