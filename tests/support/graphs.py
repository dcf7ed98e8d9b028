"""A stand-in for CUDA graph capture that, like the real one, keeps kernels and addresses and no Python."""

from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.weightless import launching
from sagegen.kernels.torch.forms import Forms
from sagegen.kernels.torch.kernels import TorchKernels
from sagegen.kernels.triton.kernels import TritonKernels
from sagegen.kernels.triton.target import Target


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if operation is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        run = partial(operation, *arguments, **keywords or {})
        result = run()
        if not operation.is_view:
            self.kernels.append(partial(_into, result, run))
        return result

    def launch(self, kernel, grid, arguments, keywords):
        self.kernels.append(partial(kernel.run, *arguments, grid=grid, warmup=False, **keywords))


def _into(result, run):
    for kept, fresh in zip(tree_leaves(result), tree_leaves(run()), strict=True):
        if kept is not fresh:
            kept.copy_(fresh)


class Captures:
    """Call it for a Capture. It counts the graphs, and their replays."""

    def __init__(self, change=lambda result, replay: replay):
        self.captured = self.replayed = 0
        self._change = change  # plants a fault

    def __call__(self, decodes):
        return self._capture

    def _capture(self, work):
        work()
        with _Recording() as recording, launching(recording.launch):
            result = work()
        self.captured += 1

        def replay():
            self.replayed += 1
            for kernel in recording.kernels:
                kernel()

        return result, self._change(result, replay)


def use_kernels(monkeypatch, form, captures=None, batch=8):
    """The next model loads on the "torch" or "triton" form of attention and of block copies, and overlaps.

    The interpreter is slow, so the other kernels are torch's and no graph has more than 32 tokens.
    """
    kind = TorchKernels
    if form == "triton":
        kind = partial(TritonKernels, target=Target(processors=1))  # so graphs have few spare programs
    kernels = kind(torch.device("cpu"), torch.float32, batch, captures)
    kernels.asynchronous = True
    kept = ("decode_attention", "prefill_attention", "copy_blocks")
    kernels.forms = Forms(**{name: getattr(kernels.forms, name) for name in kept})
    monkeypatch.setattr("sagegen.kernels.torch.shapes._MAX_TOKENS", 32)
    monkeypatch.setattr("sagegen.models.loader.make_kernels", lambda *_: kernels)
    return kernels
