"""The bodies that a load test sends."""

import itertools
import random
from collections.abc import Iterator
from typing import Any

from sagegen.errors import quote
from sagegen.parameters import normalize_key
from sagegen.protocol.records import is_unreadable
from sagegen_deploy.bench import BenchError
from sagegen_deploy.tables.rows import Input

Body = dict[str, Any]

_MOST_RECORDS = 100_000
_WORDS = """
    the a of and in to with from under over before after river city farmer doctor market winter morning road
    letter garden school engine bridge island music story price water council festival opened carried found
    built changed asked crossed sold remembered planned old new small quiet busy green early local careful
""".split()  # noqa: SIM905


def made_up(words: int, new_tokens: int) -> Iterator[Body]:
    """Random text, never the same twice, so that a server's prefix cache cannot flatter it."""
    chance = random.Random()
    while True:
        prompt = " ".join(chance.choices(_WORDS, k=words))
        yield {"inputs": prompt, "parameters": _exactly(new_tokens) | {"return_full_text": False}}


def from_file(table: Input, new_tokens: int | None) -> Iterator[Body]:
    """Returns the file's records, over and over. Without `new_tokens` each answer has its natural length."""
    records = [row.record for row in itertools.islice(table.rows(), _MOST_RECORDS)]
    if not records:
        raise BenchError(f"{table.path} holds no prompts.")
    for number, record in enumerate(records, 1):
        if is_unreadable(record):
            raise BenchError(f"Record {number} of {table.path} cannot be read. {record['error']}")
        if not isinstance(record, dict) or not {"inputs", "ask"} & set(map(normalize_key, record)):
            raise BenchError(f"Record {number} of {table.path} needs `inputs` or `ask`; got {quote(record)}.")
    if new_tokens:
        records = [record | _exactly(new_tokens) for record in records]
    return itertools.cycle(records)


def _exactly(new_tokens: int) -> Body:
    return {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
