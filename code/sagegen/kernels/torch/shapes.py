"""The shapes of step for which CUDA graphs are captured."""

from sagegen.kernels.torch.layout import BLOCK_SIZE, SHORT_SPAN, Shape
from sagegen.kernels.torch.pieces import Cut

_MAX_SEQUENCES = 256
_MAX_TOKENS = 1024  # a longer step keeps the device busy for longer than its launches take
# torch's attention copies whole tables, so its graphs come in widths too. Past these, padding costs more
# than launches do.
_WIDTHS = (8, 16, 32, 64)


def decode_shapes(batch: int, decode: Cut) -> list[Shape]:
    """Returns the shapes for steps that only decode, on Triton's attention."""
    sizes = _ladder(1, _most_sequences(batch), gap=8)
    return [Shape(rows, decode_pieces=decode.most_pieces(rows), outputs=rows) for rows in sizes]


def gathering_shapes(batch: int, max_keys: int) -> list[Shape]:
    """Returns the shapes for steps that only decode, on torch's attention.

    They come in several widths, so their rows only double.
    """
    most = _most_sequences(batch)
    widths = {min(width, -(-max_keys // BLOCK_SIZE)) for width in _WIDTHS}
    return [Shape(rows, outputs=rows, width=width) for rows in _ladder(1, most, gap=most) for width in widths]


def prompt_shapes(batch: int, max_rows: int, decode: Cut, prefill: Cut, has_logits: bool) -> list[Shape]:
    """Returns the shapes for an encoder's steps, or for steps that prefill beside a batch.

    At most a batch of their rows gets logits.
    """
    shapes = []
    for rows in _ladder(2 * SHORT_SPAN, min(max_rows, _MAX_TOKENS), gap=32):
        sequences = min(rows, _most_sequences(batch))
        prompts = min(rows // SHORT_SPAN, sequences)  # each may end in a run that is not full
        prefill_pieces = prefill.most_pieces(rows // prefill.rows + prompts)
        decode_pieces = decode.most_pieces(sequences)
        outputs = sequences if has_logits else 0
        shapes.append(Shape(rows, prefill_pieces, decode_pieces, outputs))
    return shapes


def _most_sequences(batch: int) -> int:
    """Returns the most sequences that a graph serves: the batch size, within fixed bounds."""
    return min(max(batch, SHORT_SPAN), _MAX_SEQUENCES)


def _ladder(first: int, last: int, gap: int) -> list[int]:
    """Returns sizes from `first` to `last` that double up to `gap`, then grow by that, then by eighths.

    So padding is less than `gap` rows or an eighth. A product of few rows waits for its weights anyway.
    """
    if first > last:
        return []
    sizes = []
    size = first
    while size < last:
        sizes.append(size)
        power_of_two = 1 << (size.bit_length() - 1)
        size += max(min(size, gap), power_of_two // 8)
    return [*sizes, last]
