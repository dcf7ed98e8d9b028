"""One file for each family of tuned models. `models/registry.py` lists them."""
