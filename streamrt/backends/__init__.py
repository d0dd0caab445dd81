"""The back-end protocol, its registry, and the CPU and CUDA back ends."""
