"""Refuses a JSON schema that says less than its author meant.

llguidance refuses the keywords that it cannot enforce. But as the standard asks, it passes over any that it
does not know, so a misspelled one would hold the answer to nothing.
"""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any

from sagegen.errors import RequestError, quote

_SCHEMA_KEYWORDS = (
    "items",
    "prefixItems",
    "additionalItems",
    "additionalProperties",
    "allOf",
    "anyOf",
    "oneOf",
)
_NAMED_SCHEMA_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
_RULES = """
    type enum const $ref required minProperties maxProperties minItems maxItems minLength maxLength pattern
    format minimum maximum exclusiveMinimum exclusiveMaximum multipleOf uniqueItems contains minContains
    maxContains not if then else dependencies dependentRequired dependentSchemas propertyNames
    unevaluatedItems unevaluatedProperties $dynamicRef
"""
_KEYWORDS = {*_SCHEMA_KEYWORDS, *_NAMED_SCHEMA_KEYWORDS, *_RULES.split()}
_ANNOTATIONS = {
    "title",
    "description",
    "default",
    "examples",
    "example",
    "deprecated",
    "readOnly",
    "writeOnly",
}
_BY_SPELLING = {keyword.lower(): keyword for keyword in _KEYWORDS}
_NEAR_MISS = 0.9  # how alike two spellings are, from 0 to 1
_MAX_COMPARED = 256  # unknown keys in one schema; each costs a search


def check_schema(schema: Any, field: str) -> None:
    """Raises RequestError for a misspelled keyword, and for data that was sent in a schema's place."""
    if not isinstance(schema, Mapping):
        return
    unknown = list(dict.fromkeys(key for part in _subschemas(schema) for key in _unknown_keys(part)))
    for key in unknown[:_MAX_COMPARED]:
        spelling = key[:80].lower().replace("_", "").replace("-", "")
        nearest = difflib.get_close_matches(spelling, _BY_SPELLING, n=1, cutoff=_NEAR_MISS)
        if nearest:
            raise RequestError(
                f"{field}: {quote(key)} is not a keyword of JSON Schema, so it would have no effect. "
                f"Did you mean {_BY_SPELLING[nearest[0]]!r}?"
            )
    if _unknown_keys(schema) and _KEYWORDS.isdisjoint(schema):
        raise RequestError(
            f"{field}: {quote(schema)} has no keyword of JSON Schema, so it would allow anything. Send one "
            'such as {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}.'
        )
    for part in _subschemas(schema):
        if part.get("required") is True:
            raise RequestError(
                f'{field}: "required": true has no effect on a property. List its name in the "required" of '
                "its object."
            )


def _unknown_keys(schema: Mapping[str, Any]) -> list[str]:
    """Returns the schema's keys that are neither keywords nor annotations.

    Keys such as `$schema` and `x-order` are meant to be passed over, and are not returned.
    """
    keys = [key for key in map(str, schema) if key not in _KEYWORDS and key not in _ANNOTATIONS]
    return [key for key in keys if not key.startswith(("$", "x-"))]


def _subschemas(schema: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Yields a schema, and all those within it."""
    waiting: list[Any] = [schema]
    while waiting:
        part = waiting.pop()
        if isinstance(part, list):
            waiting += part
        elif isinstance(part, Mapping):
            yield part
            waiting += [part.get(keyword) for keyword in _SCHEMA_KEYWORDS]
            for keyword in _NAMED_SCHEMA_KEYWORDS:
                if isinstance(part.get(keyword), Mapping):
                    waiting += part[keyword].values()
