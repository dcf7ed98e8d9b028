"""The instructions and tile sizes of the processor that numba compiles for."""

import llvmlite.binding
from numba import config


def _target_features() -> list[str]:
    """Returns LLVM's features, such as "+avx2": those in NUMBA_CPU_FEATURES, or else this processor's."""
    features: str | None = config.CPU_FEATURES
    if features is None:
        features = llvmlite.binding.get_host_cpu_features().flatten()
    return features.split(",")


_FEATURES = _target_features()

IS_X86 = llvmlite.binding.get_process_triple().startswith("x86")
HAS_AVX2 = "+avx2" in _FEATURES
HAS_AVX512 = "+avx512bw" in _FEATURES
HAS_VNNI = HAS_AVX512 and "+avx512vnni" in _FEATURES
NARROW_SUMS = HAS_AVX2 and not HAS_VNNI  # products of bytes are first added in 16 bits
HAS_FLOAT16 = "+f16c" in _FEATURES or not IS_X86
HAS_AMX = HAS_VNNI and "+amx-int8" in _FEATURES and "+amx-bf16" in _FEATURES
HAS_SDOT = "+dotprod" in _FEATURES  # Graviton2 and later
CACHE_LINE = 64
if HAS_AVX512:
    REGISTER_BYTES = 64
elif HAS_AVX2:
    REGISTER_BYTES = 32
else:
    REGISTER_BYTES = 16

# The instruction that looks each byte of a register up in a table of 16 bytes.
LOOK_UP: str | None = None
if HAS_AVX512:
    LOOK_UP = "x86.avx512.pshuf.b.512"
elif HAS_AVX2:
    LOOK_UP = "x86.avx2.pshuf.b"
elif "+neon" in _FEATURES:
    LOOK_UP = "aarch64.neon.tbl1.v16i8"

# A tile is TILE_ROWS tokens by PANEL outputs, and its accumulators must fit in the vector registers.
PANEL = 32 if HAS_AVX512 else 16
TILE_ROWS = 8 if HAS_AVX512 else 6
# With 32 registers, a large batch's tiles take two panels and fewer rows, and so load less for each product.
WIDE_ROWS = range(4, 7) if HAS_AVX512 else range(0)
AMX_ROWS = 32  # the most in AMX's tile
STREAMS = 3  # the panels that a lone token reads at once: a core fetches several streams faster than one
PAGES_AHEAD = 2 if HAS_AVX512 else 6  # how far attention prefetches, in squares of PANEL by PANEL

# A deep matrix is multiplied in parts of this many inputs, or twice as many in integers. Then a core's second
# cache holds the panels in use, the next ones, and a band of rows.
PART = 1024

# Integer activations and weights have one scale for each GROUP inputs, and int4 weights two.
GROUP = 64
# The bytes of a group of rounded activations, by the weights' bits. It has its levels, a float32 scale, and
# three int32 that undo the offset of int8 and of int4's halves. With 0 bits it is just bfloat16 numbers.
INPUT_GROUP_BYTES = {4: GROUP + 16, 8: GROUP + 16, 16: 2 * GROUP + 16, 0: 2 * GROUP}
