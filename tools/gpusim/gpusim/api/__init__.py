"""The driver API: one function for each call, with the name and the arguments it has in cuda.h.

Any function here that is named `cuSomething` becomes an entry point. It runs under the driver lock,
gets its arguments as `gpusim.marshal` describes, and fails by raising `CudaError`.
"""
