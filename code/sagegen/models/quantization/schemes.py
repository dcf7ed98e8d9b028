"""What a checkpoint's quantization_config says, and whether the tuned runner reads it. Needs no torch."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

BITSANDBYTES = ("int8", "nf4", "fp4")
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_BUILT_INTO_TRANSFORMERS = ("bitsandbytes", "fp8", "mxfp4", "bitnet")


@dataclass(frozen=True)
class Scheme:
    name: str  # one of BITSANDBYTES, or else the config's quant_method
    bits: int
    group: int = 0  # the inputs that share a scale; 0 is all
    outputs: int = 0  # likewise, for FP8's blocks
    zero_offset: int = 0  # GPTQ's first format stores each zero point less one
    unread: str | None = None  # what the tuned runner does not read in it

    def takes(self, quantize: str) -> bool:
        """Whether that setting suits it. int8 lets the CPU kernels round any 8-bit weights their own way."""
        return quantize in ("none", self.name) or (quantize == "int8" and self.bits == 8)

    @property
    def needs_package(self) -> bool:
        """Whether transformers would, beyond what a bundle installs."""
        return self.name not in (*BITSANDBYTES, *_BUILT_INTO_TRANSFORMERS)


def scheme_of(config: Mapping[str, Any], tensors: Collection[str] = ()) -> Scheme | None:
    saved = config.get("quantization_config")
    if not saved:
        packed = any(name.endswith(".qweight") for name in tensors)
        return (
            Scheme("AWQ or GPTQ", 4, unread="a config.json without quantization_config") if packed else None
        )
    if saved.get("load_in_4bit"):
        return Scheme(str(saved.get("bnb_4bit_quant_type", "fp4")), 4, 64)
    if saved.get("load_in_8bit"):
        return Scheme("int8", 8)

    name = str(saved.get("quant_method", "an unknown method")).lower()
    bits, group = (
        saved.get("bits", saved.get("w_bit", 4)),
        saved.get("group_size", saved.get("q_group_size", 128)),
    )
    block, zero_offset = saved.get("weight_block_size"), 0
    if name == "awq":
        layout = str(saved.get("format") or saved.get("version") or "gemm").lower()
        divided = (key.removesuffix("scales") for key in tensors if key.endswith(".scales"))
        faults = {
            f"the layout {layout}": layout != "gemm",
            "llm-awq's layout": saved.get("backend") == "llm-awq",
            "scaled activations": any(f"{module}qweight" not in tensors for module in divided),
            "no zero points": saved.get("zero_point") is False,
            f"{bits} bits": bits != 4,
        }
    elif name == "gptq":
        layout = str(saved.get("checkpoint_format") or saved.get("format") or "gptq").lower()
        zero_offset = int(layout == "gptq")
        faults = {
            f"the layout {layout}": layout not in ("gptq", "gptq_v2"),
            "Marlin's layout": saved.get("is_marlin_format"),
            f"words of {saved.get('pack_dtype')}": saved.get("pack_dtype", "int32") != "int32",
            "settings that differ by layer": any((saved.get("dynamic") or {}).values()),
        }
    elif name == "compressed-tensors":
        groups = [one for one in (saved.get("config_groups") or {}).values() if isinstance(one, Mapping)]
        kinds = [one["weights"] for one in groups if one.get("weights")] or [{}]
        bits, group, block = (kinds[0].get(key) for key in ("num_bits", "group_size", "block_structure"))
        faults = {
            f"the format {saved.get('format')}": saved.get("format") not in _COMPRESSED_FORMATS,
            "settings that differ by layer": any(kind != kinds[0] for kind in kinds),
            "transforms": saved.get("transform_config"),
            "sparse storage": (saved.get("sparsity_config") or {}).get("format", "dense") != "dense",
        }
        bits = bits if saved.get("format") == "pack-quantized" else 8  # the others take a byte
    elif name in ("fp8", "fbgemm_fp8"):
        bits, group, faults = 8, 0, {}
    else:
        return Scheme(name, 0, unread="this method")
    faults |= {f"{bits} bits": True} if bits not in (4, 8) else {}
    outputs, group = block or (0, max(group or 0, 0))
    return Scheme(name, bits, group, outputs, zero_offset, next(filter(faults.get, faults), None))
