from dataclasses import replace

import pytest

from sagegen.kernels.step import LENGTH, TABLE
from sagegen.kernels.torch.layout import BLOCK_SIZE
from sagegen.kernels.triton.attention import PagedAttention


@pytest.fixture
def off_by_one(monkeypatch):
    """Triton's attention finds the neighbouring block in the second place of each block table."""

    def attend(self, out, x, cache, group, attention):
        rows, blocks = group.rows, group.blocks.clone()
        seconds = rows[rows[:, LENGTH] > BLOCK_SIZE, TABLE].unique() + 1
        blocks[seconds] -= 1
        right(self, out, x, cache, replace(group, blocks=blocks), attention)

    right = PagedAttention.__call__
    monkeypatch.setattr(PagedAttention, "__call__", attend)
