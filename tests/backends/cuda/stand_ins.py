"""What lets the emulator pass for a GPU, and tensors on the CPU for tensors on it."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np

from ffncc_backends.tvm.cuda import cublas, driver, nvrtc, tensors
from ffncc_backends.tvm.cuda.kernel import CudaProgram


def connect(patch, emulator):
    """Kernels are built for the emulator, and its cuBLASLt is used."""
    patch.setattr(nvrtc, "cubin_for", emulator.compile)
    patch.setattr(cublas, "load_library", lambda: emulator.controls)


def install(patch, gpu):
    """Make `gpu` the current one. It gets few ranges, since `compile` runs a batch from each."""
    patch.setattr(driver, "current_gpu", lambda: gpu)
    patch.setattr(CudaProgram, "token_ranges", (8, 32))


def adopt_cpu_tensors(patch, emulator, gpu, stream=0):
    """Returns the list of all tensors whose addresses are taken."""
    import torch

    seen = []

    def address(tensor):
        start = tensor.data_ptr() if isinstance(tensor, torch.Tensor) else tensor.ctypes.data
        emulator.controls.adopt_memory(start, tensor.nbytes)
        seen.append(tensor)
        return start

    patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: stream, raising=False)
    library = tensors.TorchLibrary(torch)
    library.address = address
    patch.setattr(gpu, "ordinal", -1)  # what PyTorch calls the CPU
    patch.setattr(tensors, "LIBRARIES", libraries := {torch.Tensor: library})
    patch.setattr("ffncc_backends.tvm.cuda.kernel.LIBRARIES", libraries)
    patch.setattr(CuPyArray, "data", property(lambda array: SimpleNamespace(ptr=address(array))))
    patch.setattr(
        "ffncc.runtime.compiled.is_on_gpu", lambda value: isinstance(value, torch.Tensor | CuPyArray)
    )
    return seen


def pass_for_cuda(patch, emulator):
    """A model on the CPU is taken for one on a GPU, on which every replacement wins."""
    import torch

    from ffncc.pytorch.planning import gpu

    def seconds(call, device):
        before = emulator.controls.count_launches()
        emulator.controls.set_dry(1)
        call()
        emulator.controls.set_dry(0)
        return 1 if emulator.controls.count_launches() > before else 2

    patch.setattr(gpu, "is_gpu", lambda device: True)
    patch.setattr(gpu, "seconds", seconds)
    patch.setattr(gpu, "DEFAULT_TOKENS", (1, 9))
    for name in ("device", "stream", "Stream", "synchronize", "_sleep"):
        patch.setattr(torch.cuda, name, lambda *_: nullcontext())


def capture(emulator, call):
    """Like a CUDA graph: nothing runs until the replay, and allocating or waiting is an error."""
    emulator.controls.set_capturing(1)
    try:
        output = call()
    finally:
        graph = emulator.controls.set_capturing(0)

    def replay():
        assert emulator.controls.replay(graph) == 0

    return replay, output


class CuPyDevice(nullcontext):
    id = -1


class CuPyArray(np.ndarray):
    """As much of a CuPy array as ffncc uses."""

    device = CuPyDevice()


def fake_cupy(stream):
    return SimpleNamespace(
        ndarray=CuPyArray,
        empty=lambda shape, dtype: np.empty(shape, dtype).view(CuPyArray),
        cuda=SimpleNamespace(get_current_stream=lambda device: stream),
    )
