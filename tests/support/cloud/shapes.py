"""Checks a value against botocore's service model, limits and patterns included, as the service would."""

import functools

import botocore.session
import regex

_TYPES = {
    "structure": dict, "map": dict, "list": list, "string": str, "boolean": bool, "integer": int, "long": int,
    "float": int | float, "double": int | float, "timestamp": int | float, "blob": str | bytes,
}  # fmt: skip


class Refusal(Exception):
    """An error for the client."""

    def __init__(self, message, code="ValidationException", status=400, **fields):
        super().__init__(message)
        self.code, self.status, self.fields = code, status, fields


@functools.cache
def service_model(service):
    return botocore.session.get_session().get_service_model(service.replace("quotas", "-quotas"))


def check_call(service, operation, params):
    check(params, service_model(service).operation_model(operation).input_shape, operation)


def check(value, shape, path):
    def require(condition, constraint):
        if not condition:
            raise Refusal(f"Value {value!r} at '{path}' failed to satisfy constraint: {constraint}")

    require(isinstance(value, _TYPES[shape.type_name]), f"type {shape.type_name}")
    limits = shape.metadata
    size = len(value) if hasattr(value, "__len__") else value
    require(limits.get("min", size) <= size <= limits.get("max", size), "min or max")
    if shape.type_name == "structure":
        require(value.keys() <= shape.members.keys(), "known members only")
        require(value.keys() >= set(shape.required_members), "required members")
        for name, member in value.items():
            check(member, shape.members[name], f"{path}.{name}")
    elif shape.type_name == "map":
        for key, member in value.items():
            check(key, shape.key, f"{path}.key")
            check(member, shape.value, f"{path}.{key}")
    elif shape.type_name == "list":
        for member in value:
            check(member, shape.member, f"{path}.member")
    elif shape.type_name == "string":
        require(not shape.enum or value in shape.enum, "enum")
        # Java's spellings of the end, and of the characters above U+FFFF.
        pattern = limits.get("pattern", "(?s).*").replace(r"\z", r"\Z")
        pattern = pattern.replace(r"\uD800\uDC00-\uDBFF\uDFFF", r"\U00010000-\U0010FFFF")
        require(regex.fullmatch(pattern, value), f"pattern {pattern}")
