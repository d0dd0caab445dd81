"""Users' own code: their kernels, their arrays and streams, and the pool that a server needs."""

from streamrt._interop import exports, external
from streamrt._runtime.stream import Stream
from streamrt._runtime.tensor import Tensor

# Other libraries look for their protocols on these two classes, which lie a layer below.
Stream._interop = external
Tensor._interop = exports
