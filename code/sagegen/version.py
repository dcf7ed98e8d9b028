"""The version lives in code, since a bundle carries no package metadata."""

__version__ = "0.2.0"
