"""Puts what the last step chose into this step's layout, on the device, so that the host need not wait.

The host works out where things go, as index arrays that travel with the layout. `fill_in` then moves them.
"""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from sagegen.kernels.step import NOT_PENDING, POSITION, TABLE, TOKEN, Ints, Pending, Step, ranges


def pending_indices(step: Step, rows: Ints, blocks: Ints) -> dict[str, Ints]:
    """Returns the index arrays that `fill_in` needs, by name. `rows` and `blocks` are the layout's."""
    if step.pending is None:
        return {}
    spans = (step.pending_places != NOT_PENDING).nonzero()[0]
    places = step.pending_places[spans]
    pending_rows = step.first_rows()[spans]
    indices = {"pending_rows": pending_rows, "places": places}
    is_beam = places >= step.pending.first_beam
    if step.pending.parents is None or not is_beam.any():
        return indices

    beam_rows = pending_rows[is_beam]
    tables = rows[beam_rows, TABLE]
    full_blocks, filled = np.divmod(rows[beam_rows, POSITION], step.block_size)
    copying = filled.nonzero()[0]
    # A beam looks up each full block in its parent's table, and then the current one if it holds anything.
    beams = np.arange(len(beam_rows)).repeat(full_blocks)
    entries = ranges(tables, full_blocks)
    return indices | {
        "beam_rows": beam_rows,
        "beam_numbers": places[is_beam] - step.pending.first_beam,
        "lookup_beams": np.concatenate([beams, copying]),
        "lookup_offsets": np.concatenate([entries - tables[beams], full_blocks[copying]]),
        "entries": entries,
        "beam_targets": blocks[tables[copying] + full_blocks[copying]],
    }


def fill_in(pending: Pending, arrays: Mapping[str, Tensor]) -> None:
    """Writes the pending tokens into the step's uploaded arrays, and gives each beam its parent's blocks.

    The tokens go to "rows", the full blocks to "blocks", and the partly filled ones to the last sources of
    "copies".
    """
    rows = arrays["rows"]
    rows[:, TOKEN].index_copy_(0, arrays["pending_rows"], pending.tokens.index_select(0, arrays["places"]))
    if pending.parents is None or "beam_rows" not in arrays:
        return
    blocks = arrays["blocks"]
    entries = arrays["entries"]
    # Beams have one row each, so a parent is as many rows away as spans.
    parent_rows = arrays["beam_rows"] + pending.parents.index_select(0, arrays["beam_numbers"])
    parent_tables = rows[:, TABLE].index_select(0, parent_rows)
    lookups = parent_tables.index_select(0, arrays["lookup_beams"]) + arrays["lookup_offsets"]
    inherited = blocks.index_select(0, lookups)
    blocks.index_copy_(0, entries, inherited[: len(entries)])
    if len(inherited) > len(entries):
        arrays["copies"][len(entries) - len(inherited) :, 0] = inherited[len(entries) :]
