"""Rounds weights to four bits, with no calibration data."""

import torch
from torch import Tensor

_PEAK_LEVELS = (7.0, 7.6, 8.2, 8.8)  # past 8 the peak is clipped, and the others get finer steps


def round_to_int4(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds float32 [..., group] to levels and a scale for each group, and returns both.

    The levels are 0 to 15, and stand for -8 to 7. The scales are float32 that bfloat16 holds exactly.
    """
    scales = _best_scales(groups).bfloat16().float()
    levels = (groups / scales.where(scales != 0, 1)).round_().clamp_(-8, 7).add_(8)
    return levels.to(torch.uint8), scales


def _best_scales(groups: Tensor) -> Tensor:
    """Returns [..., 1]: of a few scales for each group, the one with the least squared error.

    Its sign puts the group's largest weight on the negative side, which has a level more.
    """
    lowest = groups.amin(-1, keepdim=True)
    highest = groups.amax(-1, keepdim=True)
    peaks = torch.where(-lowest > highest, lowest, highest)
    peaks = peaks.where(peaks.abs() > 1e-30, 1)
    relative = groups / peaks

    candidates = []
    fits = []  # how much of the group's squared norm each candidate keeps
    for peak_level in _PEAK_LEVELS:
        levels = (relative * -peak_level).round_().clamp_(-8, 7)
        overlap = torch.linalg.vecdot(levels, relative)
        scale = overlap / torch.linalg.vecdot(levels, levels).clamp_min(1)  # by least squares
        candidates.append(scale)
        fits.append(overlap * scale)
    best = torch.stack(fits, -1).argmax(-1, keepdim=True)
    return torch.stack(candidates, -1).gather(-1, best) * peaks
