"""With this folder on PYTHONPATH, Python seems to have a GPU, and none of the compiler's packages.

EMULATOR names a folder for the emulator's builds. TILES limits how many tiles are tried, and CRASH_IN
names a check that ends its process.
"""

import os
import sys
from pathlib import Path

ABSENT = "tvm tvm_ffi pydantic yaml rich typer platformdirs onnx onnxruntime safetensors huggingface_hub cupy"
sys.modules.update(dict.fromkeys(ABSENT.split()))


def emulate():
    sys.path.insert(1, str(Path(__file__).parents[4]))  # after the program
    import pytest
    import torch

    from ffncc.bench.gpu import block, checks, timing
    from ffncc_backends.tvm.cuda import kernel, tiles
    from tests.backends.cuda import stand_ins
    from tests.backends.cuda.emulator import Emulator

    assert ".pyz" in block.__file__ and ".pyz" in kernel.__file__
    emulator, patch = Emulator(Path(os.environ["EMULATOR"])), pytest.MonkeyPatch()
    stand_ins.connect(patch, emulator)
    stand_ins.install(patch, gpu := emulator.gpu())
    stand_ins.adopt_cpu_tensors(patch, emulator, gpu)
    stand_ins.pass_for_cuda(patch, emulator)

    def capture(call):
        call()
        before = emulator.controls.count_launches()
        replay, output = stand_ins.capture(emulator, call)

        def replay_pytorch():
            emulator.controls.tick()  # The clock sees only launches, and PyTorch makes none here.
            output.copy_(call())

        return replay if emulator.controls.count_launches() > before else replay_pytorch, output

    def seconds_from_cold(replay):
        with gpu:
            return gpu.time(replay)

    patch.setattr(timing, "capture", capture)
    patch.setattr(timing, "seconds_from_cold", seconds_from_cold)
    patch.setattr(timing, "DEVICE", "cpu")
    patch.setattr(torch, "compile", lambda module, mode, dynamic: module)
    patch.setattr(checks, "_HOST_CALLS", 1)
    if most := int(os.environ.get("TILES", 0)):
        every = tiles.candidates
        patch.setattr(tiles, "candidates", lambda *arguments: dict(list(every(*arguments).items())[:most]))
        patch.setattr(block, "CHECKED_COUNTS", (3,))
    if name := os.environ.get("CRASH_IN"):
        patch.setattr(checks, name, lambda _: os.abort())


if "ffncc.bench.worker_main" in sys.orig_argv:
    try:
        emulate()
    except Exception as error:  # Python would carry on without it.
        print(repr(error), file=sys.stderr, flush=True)
        os._exit(1)
