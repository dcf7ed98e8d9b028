"""The family for any causal model: transformers' own code, with its layers on sagegen's kernels.

A step's tokens go through the model as one long row, with their own positions.

- `survey.py` runs the model once, to find what its layers do, and refuses what the kernels lack.
- `replacement.py` then replaces the `forward` of its layers with those of `layers.py` and `recurrent.py`.
  `recognize.py` finds the norms and MLPs among them.
- Its attention calls `attention.py`. `older_attention.py` does that for modules with no such interface.
- `check.py` compares the result with plain calls.
"""
