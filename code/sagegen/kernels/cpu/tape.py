"""The records that Python hands to the kernels: a tape of operations, and one step's rows.

`recorder.py` writes a tape, and `replay.py` runs it.
"""

from typing import Any

import numpy as np

# The kinds of operation.
NORM = 0  # layer norm or RMS norm
QUANTIZE = 1  # rounds activations for a tile that does not multiply in float32
REORDER = 2  # puts a row's numbers in the order of a matrix's columns
LINEAR = 3  # multiplies by a matrix, or by one part of its depth
LOW_RANK = 4  # adds the update of each row's adapter
ACTIVATE = 5  # applies an activation function
CLAMP = 6  # clamps to ±limit, in place
ROTATE = 7  # applies rotary position embeddings to queries and keys, in place
STORE = 8  # writes keys and values to the KV cache
ATTEND = 9  # paged attention
COPY = 10  # copies rows, bit for bit
SOFTCAP = 11  # limit * tanh(x / limit), in place
LOG_SOFTMAX = 12  # in place
TOP = 13  # finds each row's highest scores, and their tokens
GATE = 14  # multiplies by an activation of other rows
CONVOLVE = 15  # a short causal convolution
DELTA_RULE = 16
ROUTE = 17  # chooses each token's experts, and weighs them
SORT_CHOICES = 18  # gives each of those choices a row, so that an expert's rows are neighbours
GATHER = 19  # copies each token's row to the rows of its choices
EXPERT_LINEAR = 20  # multiplies each expert's rows by its matrix
COMBINE = 21  # sums the weighted rows of each token's choices
SCALE = 22  # multiplies by a number, in place

# The activation functions.
RELU = 0
SILU = 1
GELU = 2
GELU_TANH = 3
CLAMPED_SWIGLU = 4
IDENTITY = 5  # this and the next are only a GATE's
SIGMOID = 6

# The kinds of attention.
CAUSAL = 0
FULL = 1
CROSS = 2

Record = Any  # one element of an array of the types below

_Address = np.int64  # of float32 numbers, unless its comment says otherwise. 0 is none
_Bytes = np.int64
_Flag = np.int64  # 0 or 1
_Int = np.int64
_Float = np.float32

# An operation reads the common fields and those of its kind. All others are 0.
OPERATION = np.dtype(
    [
        # Common
        ("kind", _Int),
        ("on_output_rows", _Flag),  # it runs on the rows that need logits, not on all
        ("on_choices", _Flag),  # it runs on a row for each of a token's `num_chosen` experts
        ("x", _Address),  # the first row of the input
        ("x_stride", _Bytes),
        ("x_width", _Int),  # the numbers in a row
        ("out", _Address),  # the first row of the result
        ("out_stride", _Bytes),
        ("out_width", _Int),
        ("adds_to_out", _Flag),  # a NORM, a product or a COMBINE adds its result to `out`
        # LINEAR and EXPERT_LINEAR
        ("panels", _Address),  # the packed weights
        ("panel_bytes", _Bytes),
        ("depth", _Int),  # of a panel, in its tile's steps
        ("bias", _Address),
        ("band_rows", _Int),  # about how many rows are multiplied by all panels before the next rows are
        ("next_panels", _Address),  # the next LINEAR's weights, to prefetch
        ("next_panels_bytes", _Bytes),  # of them all
        # LINEAR's tiles. `LinearTiles` in tiles/choice.py explains each.
        ("tile", _Address),
        ("has_streams", _Flag),
        ("batch_min_rows", _Int),
        ("batch_tile", _Address),
        ("batch_tile_rows", _Int),
        ("batch_takes_two_panels", _Flag),
        ("widened_step_inputs", _Int),
        # QUANTIZE
        ("weight_bits", _Int),  # of the integer weights that the result meets. 0 is AMX's bfloat16
        ("gains", _Address),  # [x_width]: a factor for each input, with int8 and int4 weights
        # REORDER
        ("order", _Address),  # [x_width]: the input that each place takes
        # LOW_RANK
        ("lora_down", _Address),  # [adapters, rank, x_width]
        ("lora_up", _Address),  # [adapters, rank, out_width]
        ("lora_rank", _Int),
        # ACTIVATE, GATE and CONVOLVE
        ("activation", _Int),
        ("gated", _Flag),  # the result is multiplied by the second half of the input
        ("swiglu_alpha", _Float),
        # GATE and DELTA_RULE
        ("gates", _Address),  # the first row's
        ("gates_stride", _Bytes),
        ("gates_width", _Int),
        # CLAMP, SOFTCAP and the clamped SwiGLU
        ("limit", _Float),
        ("factor", _Float),  # SCALE's
        # NORM, and the norm of each head that a ROTATE or a GATE may start with. All take `head_size` numbers
        ("norm_eps", _Float),
        ("norm_weight", _Address),
        ("norm_bias", _Address),
        ("norm_centered", _Flag),  # it subtracts the mean
        # ROTATE
        ("angles", _Address),  # [positions, head_size]: cosines, then sines
        ("normalizes_values", _Flag),
        # ROTATE, STORE, ATTEND and DELTA_RULE
        ("query_heads", _Int),
        ("key_heads", _Int),
        ("head_size", _Int),
        # STORE and ATTEND
        ("new_keys", _Address),  # the first row's keys, which its values follow. Rows are `x_stride` apart
        ("cache", _Address),  # this layer's blocks, as attention.py lays them out
        ("cache_block_bytes", _Bytes),
        ("cache_head_bytes", _Bytes),  # of one head in a block
        ("cache_number_bytes", _Bytes),
        ("cache_is_int16", _Flag),
        ("can_fuse", _Flag),  # set on a STORE and its ATTEND: in a decode step, the ATTEND does both
        # ATTEND
        ("attention_kind", _Int),
        ("paged_tile", _Address),  # the function that multiplies by the cache
        ("score_scale", _Float),
        ("score_softcap", _Float),  # 0 is none
        ("window", _Int),  # 0 is no sliding window
        ("position_bias", _Address),  # [query_heads, 2 * position_bias_reach + 1]
        ("position_bias_reach", _Int),
        ("alibi_slopes", _Address),  # [query_heads]
        ("sinks", _Address),  # [query_heads]
        # Two ATTENDs share one softmax through these: the first writes the logarithm of each head's sum of
        # weights, and the second, which `adds_to_out`, reads it.
        ("log_sums", _Address),  # the first row's [query_heads]
        ("log_sums_stride", _Bytes),
        # CONVOLVE and DELTA_RULE
        ("states", _Address),  # what the operation keeps of the sequence in slot 0
        ("state_stride", _Bytes),
        ("filters", _Address),  # [num_taps, x_width]. They share LINEAR's `bias`
        ("num_taps", _Int),
        ("value_heads", _Int),
        ("value_size", _Int),
        ("decay_rates", _Address),  # [value_heads]
        ("decay_biases", _Address),  # likewise
        # ROUTE to COMBINE. The last three are int64, and a SORT_CHOICES writes them.
        ("num_experts", _Int),
        ("num_chosen", _Int),
        ("renormalizes", _Flag),
        ("expert_scales", _Address),  # [num_experts]
        ("routes", _Address),  # the first token's: the weights of its experts, and then their numbers
        ("routes_stride", _Bytes),
        ("expert_starts", _Address),  # [num_experts + 1]: each expert's first row
        ("used_experts", _Address),  # [num_experts]: those that have rows, and then -1
        ("choice_rows", _Address),  # [tokens, num_chosen]
        # TOP
        ("out_tokens", _Address),  # the tokens of the scores in `out`, laid out as those are
    ],
    align=True,
)

# The columns of `Step.rows`, in their order. step.py imports torch, which the compiling process must not.
ROW = np.dtype(
    [
        ("token", _Int),
        ("position", _Int),
        ("slot", _Int),
        ("adapter", _Int),
        ("table", _Int),
        ("length", _Int),
        ("encoder_table", _Int),
        ("encoder_length", _Int),
        ("state", _Int),
    ],
    align=True,
)

# A run is up to TILE_ROWS consecutive rows that attend to the same keys. A whole span is described alike.
RUN = np.dtype([("first_row", _Int), ("num_rows", _Int)], align=True)
