"""Generates one kernel's CUDA source through TVM. Architectures from sm_80 on share it."""

import os
import threading

import tvm
from ffncc_backends.tvm.cuda.codegen import tir
from ffncc_backends.tvm.cuda.codegen.epilogue import Epilogue
from ffncc_backends.tvm.cuda.codegen.main_loop import MainLoop
from ffncc_backends.tvm.cuda.codegen.memory import KernelFrame
from ffncc_backends.tvm.cuda.codegen.route import Router
from ffncc_backends.tvm.cuda.codegen.rows import run_row
from ffncc_backends.tvm.cuda.codegen.thread_block import ThreadBlock
from ffncc_backends.tvm.cuda.launch import QUADS_AT_ONCE, CommonArguments, KernelSpec
from ffncc_backends.tvm.cuda.plan import Formula, RouterStep, pointers
from tvm.script import tirx as script
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder

_MAX_GRID = 2**31 - 1
_SOURCE_ONLY = "TVM_COMPILE_FORCE_FALLBACK"
_environment = threading.Lock()
# In place of TVM's own, which includes headers that NVRTC comes without.
_PREAMBLE = """#ifdef __CUDACC_RTC__
using uint16_t = unsigned short;
using uint32_t = unsigned;
using int32_t = int;
using int64_t = long long;
#else
#include <cstdint>
#endif
using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned;
#define CUDART_INF_F __int_as_float(0x7f800000)

"""


def generate(spec: KernelSpec) -> str:
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_80"})
    with IRBuilder() as function, builder.prim_func():
        builder.func_attr(
            {
                "global_symbol": spec.name,
                "target": target,
                "calling_conv": int(tvm.ir.CallingConv.DEVICE_KERNEL_LAUNCH),
                "tirx.launch_bounds_min_blocks_per_sm": 1,
            }
        )
        kinds = dict.fromkeys(CommonArguments._fields, "int32") | {
            "counters": "int64",
            "partial_sums": "int64",
        }
        common = CommonArguments(*(_argument(name, kind) for name, kind in kinds.items()))
        addresses = {
            memory: _argument(f"{type(memory).__name__.lower()}_{place}", "int64")
            for place, memory in enumerate(pointers(spec.step))
        }
        dtypes = {port: _argument(f"dtype_{place}", "int32") for place, port in enumerate(spec.ports)}
        with (
            builder.launch_thread("blockIdx.x", _MAX_GRID) as x,
            builder.launch_thread("blockIdx.y", _MAX_GRID) as y,
            builder.launch_thread("blockIdx.z", _MAX_GRID) as z,
            builder.launch_thread("threadIdx.x", spec.threads) as thread,
        ):
            memory = builder.alloc_buffer((1,), "uint8", scope="shared.dyn", align=128, layout=None)
            shared = tir.cast(script.cuda.cvta_generic_to_shared(builder.address_of(memory[0])), "int32")
            frame = KernelFrame(common, addresses, dtypes, (x, y, z), thread, spec.threads, tir.let(shared))
            _body(frame, spec)
    # TVM's simplifier is left out: it may reorder float arithmetic, and NVRTC folds the indices anyway.
    module = tvm.tirx.transform.LowerIntrin()(tvm.IRModule({spec.name: function.get()}))
    source = _source(module, target)
    return _PREAMBLE + source[source.index("__forceinline__") :]


def _source(module: tvm.IRModule, target: tvm.target.Target) -> str:
    """Prints the module. Where a driver is installed, TVM would also compile it unless told not to."""
    with _environment:
        before = os.environ.get(_SOURCE_ONLY)
        os.environ[_SOURCE_ONLY] = "1"
        try:
            return str(tvm.get_global_func("target.build.cuda")(module, target).inspect_source("cuda"))
        finally:
            if before is None:
                del os.environ[_SOURCE_ONLY]
            else:
                os.environ[_SOURCE_ONLY] = before


def _argument(name: str, dtype: str) -> tir.Expr:
    return builder.arg(name, tvm.tirx.Var(name, dtype))


def _body(frame: KernelFrame, spec: KernelSpec) -> None:
    _clear_counters(frame)
    if isinstance(spec.step, Formula):
        run_row(frame, spec.step, frame.block_index[0], frame.threads, QUADS_AT_ONCE)
    elif isinstance(spec.step, RouterStep):
        Router(frame, spec.step).run()
    else:
        assert spec.tile
        block = ThreadBlock(frame, spec.step, spec.tile)
        MainLoop(block).run()
        Epilogue(block).run()


def _clear_counters(frame: KernelFrame) -> None:
    """Zeroes the counters of later launches. Scratch memory is new for each call, and this saves a launch."""
    turns, _ = tir.divide(frame.common.to_clear + (frame.threads - 1 - frame.thread), frame.threads)
    with tir.when(*(axis == 0 for axis in frame.block_index)), tir.loop(0, turns) as turn:
        address = frame.common.counters + tir.wide(4 * (turn * frame.threads + frame.thread))
        tir.store("global", address, [tir.constant(0, "uint32")])
