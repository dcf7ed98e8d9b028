"""Has the real quantizers save a model: `python quantizers.py MODEL FOLDER`, in their environment.

FOLDER/CASE/saved is the checkpoint. FOLDER/CASE/widened has its values in float32, as its maker reads them.
"""

import copy
import importlib.util
import shutil
import sys
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

GROUP = 64


def eight_bits(kind, shape, group):
    """Levels of every value, with scales and zero points, and the weights that they stand for."""
    chance = torch.Generator().manual_seed(0)
    levels = torch.randint(-128, 128, shape, dtype=torch.int8, generator=chance)
    scales = torch.rand(shape[0], shape[1] // group, generator=chance) / 256
    zeros = torch.randint(-128, 128, scales.shape, generator=chance).float()
    values = levels.float()
    if kind == "fp8":
        levels[levels & 0x7F == 0x7F] = 0  # NaN
        values = levels.view(torch.float8_e4m3fn).float()
    if kind == "zero points":
        values -= zeros.repeat_interleave(group, 1)
    parts = {"format": "fp8" if kind == "fp8" else "int8", "levels": levels, "scales": scales}
    if kind == "zero points":
        parts["zeros"] = zeros
    return parts, values * scales.repeat_interleave(group, 1)


def layers(model):
    return [(name, one) for name, one in model.named_modules() if name.endswith("_proj")]


def awq(model):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    values = {}
    for name, layer in layers(model):
        low, high = layer.weight.unflatten(1, (-1, GROUP)).aminmax(dim=2)
        scales = (high - low) / 14
        packed = WQLinear_GEMM.from_linear(layer, 4, GROUP, scales=scales.T, zeros=(-low / scales).ceil().T)
        values[name] = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, GROUP).T
        model.set_submodule(name, packed)
    return values, {
        "quant_method": "awq",
        "bits": 4,
        "group_size": GROUP,
        "version": "gemm",
        "zero_point": True,
    }


def gptq(model, bits, group_size, desc_act=False, sym=True):
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization.gptq import GPTQ

    torch.cuda.synchronize = lambda: None  # it calls this on a CPU too
    values = {}
    for name, layer in layers(model):
        solver, inputs = GPTQ(layer), layer.in_features
        solver.quantizer.configure(bits, perchannel=True, sym=sym)
        solver.add_batch(torch.randn(1, 400, inputs, generator=torch.Generator().manual_seed(0)), None)
        found = solver.fasterquant(group_size=group_size, actorder=desc_act)
        values[name] = layer.weight.clone()
        packed = QuantLinear(bits, group_size, inputs, layer.out_features, True, weight_dtype=torch.float32)
        packed.bias.zero_()  # it saves one for every layer
        packed.pack(layer, *found)
        model.set_submodule(name, packed)
    options = {"bits": bits, "group_size": group_size, "desc_act": desc_act, "sym": sym}
    return values, {"quant_method": "gptq", **options}


def compressed(model, preset):
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as library

    scheme = library.preset_name_to_scheme(preset, ["Linear"])
    library.apply_quantization_config(
        model, library.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    )
    values = {}
    for name, layer in layers(model):
        (rows, columns), (outputs, inputs) = torch.atleast_2d(layer.weight_scale).shape, layer.weight.shape
        blocks = layer.weight.view(rows, outputs // rows, columns, inputs // columns)
        found = library.utils.calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
        for part, value in zip(("weight_scale", "weight_zero_point"), found, strict=True):
            if hasattr(layer, part):
                getattr(layer, part).copy_(value.view_as(getattr(layer, part)))
        zeros = getattr(layer, "weight_zero_point", None)
        values[name] = library.fake_quantize(layer.weight, layer.weight_scale, zeros, scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return values, compressor.quantization_config.model_dump(mode="json")


def fp8_blocks(model):
    """The published format of DeepSeek's and Qwen's checkpoints, which only a GPU's quantizer writes."""
    values = {}
    for name, layer in layers(model):
        blocks = layer.weight.unflatten(0, (-1, 128)).unflatten(2, (-1, 128))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        levels = (blocks / scales).to(torch.float8_e4m3fn)
        values[name] = (levels.float() * scales).view_as(layer.weight)
        layer.weight = torch.nn.Parameter(levels.view_as(layer.weight), requires_grad=False)
        layer.register_buffer("weight_scale_inv", scales[:, 0, :, 0].contiguous())
    return values, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


FOUR_BITS = {
    "awq": awq,
    "gptq": partial(gptq, bits=4, group_size=GROUP),
    "gptq-act-order": partial(gptq, bits=4, group_size=32, desc_act=True, sym=False),
    "gptq-one-group": partial(gptq, bits=4, group_size=-1),
    **{preset: partial(compressed, preset=preset) for preset in ("W4A16", "W4A16_ASYM")},
}
EIGHT_BITS = {
    "gptq-8": partial(gptq, bits=8, group_size=GROUP, desc_act=True),
    "fp8": fp8_blocks,
    **{
        name: partial(compressed, preset=name)
        for name in ("W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK")
    },
}


@torch.no_grad()
def main(source, folder):
    for package in ("awq", "auto_gptq"):  # their first modules need transformers 4, and their layers do not
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    original = AutoModelForCausalLM.from_pretrained(source)
    for case, quantize in (FOUR_BITS | EIGHT_BITS).items():
        saved, widened = copy.deepcopy(original), copy.deepcopy(original)
        values, saved.config.quantization_config = quantize(saved)
        for name, layer in layers(widened):
            layer.weight.copy_(values[name])
        for name, model in (("saved", saved), ("widened", widened)):
            model.save_pretrained(shutil.copytree(source, Path(folder, case, name)))


if __name__ == "__main__":
    main(*sys.argv[1:])
