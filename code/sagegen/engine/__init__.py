"""Continuous batching: one thread owns the model and repeats schedule, run, choose, record.

A request goes through these files in turn:

1. `engine.py`: `Engine.submit` puts a `Request` (`sequence.py`) in the inbox of the engine's thread, which
   calls `EngineCore.step` (`core.py`) in a loop.
2. `scheduler.py` admits it, with blocks from `kv_cache_manager.py`, and picks a `Batch`: its prompt in chunks
   at first, and then one token a step.
3. `sequence_table.py` turns the batch into the arrays of a `Step`, and the runner turns those into logits.
4. `choices.py` applies `logits_processors.py` and `sampler.py` to them. Beams go to `beam_search.py`.
5. `outputs.py` appends the token, has `text/detokenizer.py` decode it, and builds the events for
   `Request.emit`: a `Piece` for each streamed token, and a `Completion` with the last.
"""
