"""Devices, streams, events and tensors: all that is written once, above the back ends."""
