"""The bodies of /tokenize and /detokenize, as vLLM has them."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, Field

from sagegen.errors import RequestError, quote, suggest
from sagegen.protocol.bodies.fields import Flag, Ignored, Text, TokenIdList, validate


class TokenizerBody(BaseModel):
    """A body without parameters, so any key but its fields is refused."""

    model: Ignored = None

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        """Validates a body's flattened values. Raises RequestError."""
        # As a null, a missing field gets its own type's words.
        required = {name: None for name, field in cls.model_fields.items() if field.is_required()}
        body = validate(cls, {**required, **values})
        for key in values:
            if key not in cls.model_fields:
                raise RequestError(f"{quote(key)} is not a known key.{suggest(key, cls.model_fields)}")
        return body


class TokenizeBody(TokenizerBody):
    """A text to turn into token ids."""

    prompt: Text
    add_special_tokens: Flag = Field(default=True, description="Add those that surround every prompt.")


class DetokenizeBody(TokenizerBody):
    """Token ids to turn into text."""

    tokens: TokenIdList
