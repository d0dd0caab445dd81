"""The check on real hardware. See docs/gpu-check.md."""
