"""Tensors of a few bits per element, in Caffe2's bit planes."""
