"""What is installed, and whether we can use it. Nothing here opens a device."""

from dataclasses import dataclass

from streamrt._model.errors import StreamrtError
from streamrt.backends.cuda import compiler, driver, versions
from streamrt.backends.cuda.driver import DriverError, Handle, attribute, call, cu
from streamrt.backends.protocol import UnavailableError

OLDEST_ARCHITECTURE = 75


@dataclass(frozen=True, slots=True)
class Gpu:
    """One device's fixed properties."""

    ordinal: int
    handle: Handle
    name: str
    capacity: int
    capability: int
    """The compute capability, as in 90 for 9.0."""
    processors: int
    has_pools: bool

    def architecture(self) -> int:
        """Return what to compile for, or raise UnavailableError."""
        known = [a for a in compiler.architectures() if a >= OLDEST_ARCHITECTURE]
        # A cubin runs on its own architecture and on later ones of the same generation.
        fitting = [a for a in known if a <= self.capability and a // 10 == self.capability // 10]
        if fitting and self.has_pools:
            return max(fitting)
        if fitting:
            problem = "has no stream-ordered memory pools; on a virtual GPU, enable unified memory"
        elif self.capability < min(known):
            problem = f"is sm_{self.capability}; use a GPU of sm_{min(known)} or later"
        else:
            package = "nvidia-cuda-nvrtc" + "-cu12" * (compiler.version()[0] == 12)
            problem = f"is sm_{self.capability}, which NVRTC lacks; upgrade {package}"
        raise UnavailableError(f"cuda:{self.ordinal} ({self.name}) {problem}", present=True)


def driver_version() -> tuple[int, int]:
    """Return the newest CUDA version that the driver supports."""
    major, rest = divmod(call(cu.cuDriverGetVersion), 1000)
    return major, rest // 10


def discover() -> list[Gpu]:
    """Start the driver and return its devices, or raise UnavailableError if none is usable."""
    try:
        call(cu.cuInit, 0)
        gpus = [_inspect(ordinal) for ordinal in range(call(cu.cuDeviceGetCount))]
        supported = driver_version()
    except (StreamrtError, RuntimeError) as error:
        absent = (driver.NO_DEVICE, driver.STUB_LIBRARY)
        if not (isinstance(error, DriverError) and error.status in absent):
            reason = (
                f"the NVIDIA driver does not start ({error}); check that nvidia-smi works, and "
                "that this process was not forked from one that used CUDA"
            )
            raise UnavailableError(reason, present=True) from error
        gpus = []
    if not gpus:
        raise UnavailableError("the NVIDIA driver shows no GPU to this process", present=False)
    try:
        nvrtc = compiler.version()
    except RuntimeError:
        nvrtc = None
    if mismatch := versions.mismatch(supported, versions.bindings(), nvrtc):
        raise UnavailableError(mismatch, present=True)

    problems = []
    for gpu in gpus:
        try:
            gpu.architecture()
        except UnavailableError as error:
            problems.append(error)
    if len(problems) == len(gpus):
        raise problems[0]
    return gpus


def _inspect(ordinal: int) -> Gpu:
    handle = call(cu.cuDeviceGet, ordinal)
    major, minor = (attribute(handle, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    return Gpu(
        ordinal,
        handle,
        name=call(cu.cuDeviceGetName, 256, handle).partition(b"\0")[0].decode(errors="replace"),
        capacity=int(call(cu.cuDeviceTotalMem, handle)),
        capability=10 * major + minor,
        processors=attribute(handle, "MULTIPROCESSOR_COUNT"),
        has_pools=bool(attribute(handle, "MEMORY_POOLS_SUPPORTED")),
    )
