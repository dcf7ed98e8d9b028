"""Bytes to validated requests, and results to bytes. Nothing here needs torch."""

from sagegen.protocol.decode import decode
from sagegen.protocol.encode import encode
from sagegen.protocol.json_text import dumps
from sagegen.protocol.records import Records
from sagegen.text.charsets import read_text

__all__ = ["Records", "decode", "dumps", "encode", "read_text"]
