"""A long run of random work, in which every result is checked: `python -m tools.soak`.

It fails on a wrong result, on a hang, and if memory, threads or descriptors keep growing.
"""
