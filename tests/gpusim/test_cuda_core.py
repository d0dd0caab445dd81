"""A client that was not written for the simulator."""

import numpy as np

from tests.gpusim.client import simulated

SAXPY = """
template <typename T>
__global__ void saxpy(T a, const T* x, T* y, size_t n) {
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
        y[i] = a * x[i] + y[i];
}
"""


@simulated()
def test_compile_launch_time_and_copy():
    from cuda import core

    device = core.Device()
    device.set_current()
    stream, side = device.create_stream(), device.create_stream()
    options = core.ProgramOptions(std="c++17", arch=f"sm_{device.arch}", lineinfo=True)
    code = core.Program(SAXPY, "c++", options).compile("cubin", name_expressions=["saxpy<float>"])
    kernel = code.get_kernel("saxpy<float>")

    count = 1000
    host = core.LegacyPinnedMemoryResource().allocate(4 * count)
    values = np.from_dlpack(host).view(np.float32)
    values[:] = np.arange(count)
    x, y = (device.allocate(4 * count, stream=stream) for _ in range(2))
    x.copy_from(host, stream=stream)
    y.copy_from(host, stream=stream)

    timed = core.EventOptions(timing_enabled=True)
    start = stream.record(options=timed)
    config = core.LaunchConfig(grid=3, block=128)
    core.launch(stream, config, kernel, np.float32(2), x, y, np.uint64(count))
    end = stream.record(options=timed)
    side.wait(end)
    y.copy_to(host, stream=side)
    side.sync()

    assert end.is_done
    assert end - start > 0
    assert (values == 3 * np.arange(count)).all()
    assert kernel.num_arguments == 4
    assert device.name == "Simulated GPU"
