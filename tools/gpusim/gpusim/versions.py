"""The releases of the driver that can be simulated, and how they differ."""

from typing import NamedTuple


class Release(NamedTuple):
    number: int
    """As cuDriverGetVersion gives it."""
    ptx: tuple[int, int]
    """The newest PTX that it compiles."""


RELEASES = {
    "12.4": Release(12040, (8, 4)),
    "12.8": Release(12080, (8, 7)),
    "13.0": Release(13000, (9, 0)),
}

# The version from which a name means its `_v2`, where the two take different arguments.
REVISED = {
    "cuCtxGetDevice": 13000,
    "cuCtxSynchronize": 13000,
    "cuGraphAddNode": 12030,
    "cuStreamGetCtx": 12050,
}

# When each simulated symbol that the oldest release lacks came, according to cudaTypedefs.h.
INTRODUCED = {
    "cuEventElapsedTime_v2": 12080,
    "cuStreamGetDevice": 12080,
    **{f"{name}_v2": version for name, version in REVISED.items()},
}
