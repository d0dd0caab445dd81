"""Benchmarks: streamrt beside its peers, in one run."""
