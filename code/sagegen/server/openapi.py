"""What the OpenAPI page says of the generation routes, whose bodies go to the hooks unparsed."""

from typing import Any

from sagegen.parameters import Parameters
from sagegen.protocol import media

_TEXT = {"type": "string"}
_FLAG = {"type": "boolean"}
_OBJECT = {"type": "object"}
_IDS = {"type": "array", "items": {"type": "integer"}}
_CHAT = {
    "type": "array",
    "items": {
        "type": "object",
        "required": ["role", "content"],
        "properties": {"role": _TEXT, "content": _TEXT},
    },
}
_TEXTS = {"type": "array", "items": _TEXT}
_END_USER = {"type": "string", "description": "Requests that differ in this share no cached prompt."}
_NOTICES = {
    "type": "object",
    "description": "Each returned sequence, each OpenAI choice and a stream's last event may have these.",
    "properties": {
        "truncated": _FLAG | {"description": "A time-out, or a length that nobody set, cut the answer."},
        "warnings": _TEXTS | {"description": "Sentences that say what was lost of the prompt or the answer."},
    },
}
_CHOICES = {"type": "object", "properties": {"choices": {"type": "array", "items": _NOTICES}}}
_RESULT = {"anyOf": [_NOTICES, _CHOICES, {"type": "array"}]}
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


def _parameters() -> dict[str, Any]:
    properties = Parameters.model_json_schema()["properties"]
    return {**properties, "grammar": {"type": "object", "description": "TGI's grammar or a response_format."}}


def _shape(key: str, schema: dict[str, Any], **more: Any) -> dict[str, Any]:
    end_user = dict.fromkeys(("user", "safety_identifier", "cache_salt"), _END_USER)
    return {
        "title": key,
        "type": "object",
        "required": [key],
        "properties": {key: schema, "stream": _FLAG, **end_user, **more},
    }


def describe(*shapes: str) -> dict[str, Any]:
    """The `openapi_extra` of a route that is meant for these shapes."""
    parameters = _parameters()
    openai = {"model": _TEXT, "max_tokens": {"type": "integer"}, "n": {"type": "integer"}, **parameters}
    ending = {
        "continue_final_message": _FLAG,
        "add_generation_prompt": _FLAG,
        "chat_template_kwargs": _OBJECT,
    }
    tools: dict[str, Any] = {"tools": {"type": "array", "items": _OBJECT}, "parallel_tool_calls": _FLAG}
    tools["tool_choice"] = {"anyOf": [_TEXT, _OBJECT]}
    nested = {"type": "object", "properties": parameters | ending}
    known = {
        "inputs": _shape("inputs", {"anyOf": [_TEXT, _TEXTS, _CHAT]}, parameters=nested),
        "ask": _shape("ask", _TEXT, **parameters),
        "messages": _shape(
            "messages", _CHAT, logprobs=_FLAG, top_logprobs={"type": "integer"}, **tools, **ending, **openai
        ),
        "prompt": _shape(
            "prompt", {"anyOf": [_TEXT, _TEXTS, _IDS]}, echo=_FLAG, logprobs={"type": "integer"}, **openai
        ),
    }
    question = "What is the capital of France?"
    prompts = {
        key: [{"role": "user", "content": question}] if key == "messages" else question for key in shapes
    }
    content: dict[str, Any] = {
        media.JSON: {
            "schema": {"anyOf": [known[key] for key in shapes]},
            "examples": {key: {"value": {key: prompt, "max_tokens": 32}} for key, prompt in prompts.items()},
        }
    }
    if len(shapes) > 1:
        content |= {kind: {"schema": _TEXT} for kind in (media.TEXT, media.JSON_LINES, media.CSV, media.TSV)}
    success = {
        "description": "The result, or a stream.",
        "content": {media.JSON: {"schema": _RESULT}, media.EVENT_STREAM: {}},
    }
    return {
        "requestBody": {"required": True, "content": content},
        "responses": {"200": success, **{str(code): {"description": text} for code, text in _ERRORS.items()}},
    }
