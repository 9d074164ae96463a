"""Times CUDA graphs, so that no contender pays for Python or for launches."""

from collections.abc import Callable

import torch

DEVICE = "cuda"
_WARM_UP_CALLS = 3


def capture(call: Callable[[], torch.Tensor]) -> tuple[Callable[[], None], torch.Tensor]:
    """Captures a call as a CUDA graph. Returns its replay, and the tensor that it fills."""
    side = torch.cuda.Stream()  # type: ignore[no-untyped-call]
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(_WARM_UP_CALLS):
            call()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = call()
    return graph.replay, output


def seconds_from_cold(replay: Callable[[], None]) -> float:
    """Times a replay after a large write, which empties the L2 cache and hides the time to launch."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    size = 8 * torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    torch.zeros(size, dtype=torch.uint8, device=DEVICE)
    start.record()
    replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000
