"""Loads Triton's sampler at start: compiles it for the model's vocabulary, and compares it with torch's."""

import numpy as np
import torch
from torch import Tensor

from sagegen.errors import LoadError
from sagegen.kernels.torch.sampling import SAMPLING, Draw, draw_greedy, draw_sorted
from sagegen.kernels.triton.check import launch_failure
from sagegen.models.device import current
from sagegen.models.runner import Runner

# Each is a row of the trial: temperature, top_k, top_p, min_p and typical_p.
_TRIALS = [
    (1.0, 0, 0.9, 0.0, 1.0),
    (0.7, 50, 0.8, 0.0, 1.0),
    (1.5, 300, 1.0, 0.0, 1.0),
    (0.5, 0, 0.95, 0.01, 1.0),
    (1.0, 0, 1.0, 0.0, 1.0),
    (0.0, 0, 1.0, 0.0, 1.0),
]
_INTERPRETED_VOCABULARY = 128
_TOLERANCE = 1e-4  # of the uniform number, since the two forms round their probabilities differently


def load_fused_sampler(runner: Runner, required: bool) -> Draw | None:
    """Returns Triton's sampler, with all its kernels compiled and checked.

    If it cannot be used, adds a note to the runner and returns None, or raises LoadError if it is `required`.
    """
    try:
        from sagegen.kernels.triton.sampling import draw

        with current(runner.device):
            if _agrees_with_torch(draw, runner.vocabulary, runner.device):
                return draw
        reason = "its results differ"
    except Exception as error:  # Triton, its compilers and the driver raise many kinds
        reason = launch_failure(error)
    if required:
        raise LoadError(f'kernels is "triton", but Triton\'s sample cannot be used: {reason}.')
    runner.notes.append(f"torch stands in for Triton's sample: {reason}")
    return None


def _agrees_with_torch(draw: Draw, vocabulary: int, device: torch.device) -> bool:
    """Returns whether `draw` picks the same tokens from random scores as torch's sampler does.

    This one call compiles every kernel, since only the vocabulary's size is compiled into them.
    """
    samplings = np.array(_TRIALS, SAMPLING)
    if device.type == "cpu":  # the interpreter compiles nothing, and is slow
        samplings = samplings[:1]
        vocabulary = min(vocabulary, _INTERPRETED_VOCABULARY)
    noise = torch.randn(len(samplings), vocabulary, generator=torch.Generator().manual_seed(0))
    scores = (2 * noise).bfloat16().float().to(device)  # with ties, as a model's have
    uniforms = np.linspace(0.3, 0.8, len(samplings))
    is_greedy = torch.from_numpy(samplings["temperature"] == 0).to(device)

    def expected(shift: float) -> Tensor:
        """Returns torch's tokens when each uniform number is moved by `shift`."""
        return torch.where(is_greedy, draw_greedy(scores), draw_sorted(scores, samplings, uniforms + shift))

    found = draw(scores, samplings, uniforms)
    return bool(((expected(_TOLERANCE) <= found) & (found <= expected(-_TOLERANCE))).all())
