"""Captured nets, and the loops and branches over them."""
