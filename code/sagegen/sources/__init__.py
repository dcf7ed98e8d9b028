"""Finds a model's files, from a Hub id, a folder or an archive. Imports neither torch nor transformers."""

from sagegen.sources.source import Source, locate
from sagegen.sources.weight_files import weight_files

__all__ = ["Source", "locate", "weight_files"]
