"""What the OpenAPI page says of the routes' bodies, from the models that validate them.

FastAPI cannot derive it, since a body reaches the hooks as bytes.
"""

import functools
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from sagegen.parameters import ALIASES
from sagegen.protocol import media
from sagegen.protocol.bodies.fields import build_model
from sagegen.protocol.responses.base import Notices
from sagegen.protocol.shapes import SHAPES

_EXAMPLE_QUESTION = "What is the capital of France?"
_OPENAI_SPELLINGS = ("max_tokens", "n")
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_ERRORS = {
    400: "The body cannot be read.",
    401: "The API key is missing or wrong.",
    404: "The adapter header, the inference component or `model` names nothing that is served.",
    406: "`Accept` allows no type that can be served.",
    413: "The body is too large.",
    415: "The content type is not supported.",
    422: "A field is wrong; the message names it.",
    429: "The queue is full, or the time ran out in it.",
    500: "Generation failed.",
    503: "The model is not ready.",
}


class _ShortSchema(GenerateJsonSchema):
    """Writes JSON schemas without what every field would repeat."""

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        """Gives bounds JSON Schema's names. pydantic keeps its own for a number that has a validator."""
        generated = super().generate_inner(schema)
        for pydantic_name, name in _BOUNDS.items():
            if pydantic_name in generated:
                generated[name] = generated.pop(pydantic_name)
        return generated

    def field_title_should_be_set(self, schema: object) -> bool:
        """Returns False, since a field's title would only repeat its name."""
        return False

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        """Leaves null out, since everywhere it is the same as absent."""
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        """Shows a default only if it is a flag or a text."""
        if isinstance(schema.get("default"), bool | str):
            return super().default_schema(schema)
        return self.generate_inner(schema["schema"])


@functools.cache
def schema_of(model: type) -> dict[str, Any]:
    """Returns a model's JSON schema without references, since a route cannot add to the page's components."""
    if issubclass(model, BaseModel):
        build_model(model)
    schema = TypeAdapter(model).json_schema(schema_generator=_ShortSchema)
    definitions = schema.pop("$defs", {})
    inlined: dict[str, Any] = _inline_references(schema, definitions)
    return inlined


def _inline_references(node: Any, definitions: dict[str, Any]) -> Any:
    """Returns a part of a schema with each `$ref` replaced by what it refers to."""
    if isinstance(node, list):
        return [_inline_references(item, definitions) for item in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        name = node["$ref"].removeprefix("#/$defs/")
        node = definitions[name] | node
    return {key: _inline_references(value, definitions) for key, value in node.items() if key != "$ref"}


def describe(*shapes: str) -> dict[str, Any]:
    """Returns the `openapi_extra` of a generation route that is meant for the shapes with these keys."""
    content: dict[str, Any] = {
        media.JSON: {
            "schema": {"anyOf": [body_schema(key) for key in shapes]},
            "examples": {key: {"value": _example(key)} for key in shapes},
        }
    }
    if len(shapes) > 1:
        for kind in (media.TEXT, media.JSON_LINES, media.CSV, media.TSV):
            content[kind] = {"schema": {"type": "string"}}
    return {"requestBody": {"required": True, "content": content}, "responses": _responses()}


def body_schema(key: str) -> dict[str, Any]:
    """Returns the schema of a shape. Its parameters stand beside the prompt, and `parameters` says so."""
    schema = schema_of(SHAPES[key])
    fields = dict(schema["properties"])
    parameters = fields["parameters"]["properties"]
    properties = {key: fields.pop(key), **parameters}
    for spelling in _OPENAI_SPELLINGS:
        properties[spelling] = parameters[ALIASES[spelling]]
    properties.update(fields)
    properties["parameters"] = {
        "type": "object",
        "description": "May hold any of the keys beside the prompt.",
    }
    return schema | {"title": key, "properties": properties}


def _example(key: str) -> dict[str, Any]:
    """Returns a body of the shape with this key, for the page's "Try it out"."""
    prompt: object = _EXAMPLE_QUESTION
    if key == "messages":
        prompt = [{"role": "user", "content": _EXAMPLE_QUESTION}]
    return {key: prompt, "max_tokens": 32}


def _responses() -> dict[str, Any]:
    """Returns the description of a generation route's responses, by status."""
    notices = schema_of(Notices)
    choices = {"type": "object", "properties": {"choices": {"type": "array", "items": notices}}}
    result = {"anyOf": [notices, choices, {"type": "array"}]}
    success = {
        "description": "The result, or a stream.",
        "content": {media.JSON: {"schema": result}, media.EVENT_STREAM: {}},
    }
    return {"200": success, **{str(code): {"description": text} for code, text in _ERRORS.items()}}
