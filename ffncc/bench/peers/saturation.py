"""Whether the peers' int8 kernels need narrower weights on this CPU."""

from ffncc.runtime.targets import host_features


def int8_saturates() -> bool:
    """Whether int8 sums can saturate: without VNNI, x86 kernels add product pairs in 16 bits."""
    return "avx2" in host_features() and not {"avxvnni", "avx512vnni"} & host_features()
