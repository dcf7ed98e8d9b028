"""Bytes to text, and text to tokens and back: charsets, templates, detokenizing, stop strings, grammars."""
