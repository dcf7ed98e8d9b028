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

_MAX_RECORDS = 100_000
_WORDS = """
    the a of and in to with from under over before after river city farmer doctor market winter morning road
    letter garden school engine bridge island music story price water council festival opened carried found
    built changed asked crossed sold remembered planned old new small quiet busy green early local careful
""".split()  # noqa: SIM905


def random_bodies(num_words: int, new_tokens: int) -> Iterator[Body]:
    """Yields bodies of random words without end. None repeats, so a prefix cache cannot flatter a server."""
    generator = random.Random()
    while True:
        prompt = " ".join(generator.choices(_WORDS, k=num_words))
        yield {"inputs": prompt, "parameters": _exact_length(new_tokens) | {"return_full_text": False}}


def bodies_from_file(table: Input, new_tokens: int | None) -> Iterator[Body]:
    """Returns the file's records, over and over. Without `new_tokens` each answer has its natural length."""
    records = [row.record for row in itertools.islice(table.rows(), _MAX_RECORDS)]
    if not records:
        raise BenchError(f"{table.path} holds no prompts.")
    for number, record in enumerate(records, 1):
        if is_unreadable(record):
            raise BenchError(f"Record {number} of {table.path} cannot be read. {record['error']}")
        if not isinstance(record, dict) or not {"inputs", "ask"} & set(map(normalize_key, record)):
            raise BenchError(f"Record {number} of {table.path} needs `inputs` or `ask`; got {quote(record)}.")
    if new_tokens:
        records = [record | _exact_length(new_tokens) for record in records]
    return itertools.cycle(records)


def _exact_length(new_tokens: int) -> Body:
    """Returns the parameters that make an answer exactly `new_tokens` long."""
    return {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
