"""The flags of the commands that reach AWS. Those of `deploy` and `transform` come from aws/arguments.py."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, TypeVar, get_origin, get_type_hints

import typer
from pydantic.fields import FieldInfo
from typer.models import OptionInfo

from sagegen.errors import SettingsError, quote
from sagegen_deploy.aws.arguments import EndpointOptions, ModelOptions
from sagegen_deploy.cli import options

Command = TypeVar("Command", bound=Callable[..., None])

Name = Annotated[str, typer.Argument(metavar="NAME", help="The endpoint's name.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the calls, and change nothing.")]
Bucket = Annotated[str | None, EndpointOptions.flags()["bucket"]]
TestBody = Annotated[str | None, EndpointOptions.flags()["test_body"]]

_KEYWORD_ONLY = inspect.Parameter.KEYWORD_ONLY
# Together these make the field `settings`.
_SETTINGS_PARAMETERS = [
    inspect.Parameter("preset", _KEYWORD_ONLY, default=None, annotation=options.Preset),
    inspect.Parameter("sets", _KEYWORD_ONLY, default=None, annotation=options.Sets),
    inspect.Parameter("adapters", _KEYWORD_ONLY, default=None, annotation=options.Adapters),
]


def with_flags(
    options_class: type[ModelOptions], optional: Sequence[str] = ()
) -> Callable[[Command], Command]:
    """Returns a decorator that gives a command the flags which `options_class` declares.

    The command takes their values as `**flags`, and hands those to `read_flags`. It has another source
    for the required fields that are named as `optional`.
    """

    def decorate(command: Command) -> Command:
        """Puts the options' flags into `command`'s signature, in place of `**flags`, and returns it."""
        parameters = [
            parameter.replace(default=None) if parameter.name in optional else parameter
            for parameter in _declared_parameters(options_class)
        ]
        for parameter in inspect.signature(command).parameters.values():
            if parameter.kind is not inspect.Parameter.VAR_KEYWORD:
                parameters.append(parameter.replace(kind=_KEYWORD_ONLY))
        vars(command)["__signature__"] = inspect.Signature(parameters)  # which is all that typer reads
        return command

    return decorate


def read_flags(options_class: type[ModelOptions], values: Mapping[str, Any]) -> dict[str, Any]:
    """Turns the values of the flags that `with_flags` added into keywords for `options_class.parse`."""
    given = {"settings": options.overrides(values["preset"], values["sets"], values["adapters"])}
    for name, flag in options_class.flags().items():
        field_type = options_class.model_fields[name].annotation
        value = values[name]
        if get_origin(field_type) is dict:
            value = pairs(_spelling(name, flag), value)
        elif field_type is Any:
            value = json_value(_spelling(name, flag), value)
        is_left_out = value is None or (field_type is bool and not value)  # such a flag has no --no- form
        if not is_left_out:
            given[name] = value
    return given


def pairs(flag: str, assignments: Sequence[str] | None) -> dict[str, str]:
    """Returns the values of a repeated KEY=VALUE flag, by key. Raises SettingsError."""
    table: dict[str, str] = {}
    for assignment in assignments or ():
        key, equals, value = assignment.partition("=")
        if not equals or not key:
            raise SettingsError(f"{flag} takes KEY=VALUE.")  # what was given may be a secret
        if key in table and table[key] != value:
            raise SettingsError(f"{flag} gives {quote(key)} two values.")
        table[key] = value
    return table


def json_value(flag: str, text: str | None) -> Any:
    """Parses a flag's JSON text. Returns None for a flag that was not given. Raises SettingsError."""
    if text is None:
        return None
    try:
        return json.loads(text)
    except ValueError as error:
        raise SettingsError(f"{flag} takes JSON; got {quote(text)} ({error}).") from None


def _declared_parameters(options_class: type[ModelOptions]) -> list[inspect.Parameter]:
    """Returns typer's parameters for the flags of `options_class`, with those of ModelOptions last."""
    fields = options_class.model_fields
    bare_types = get_type_hints(options_class)  # without validators, which typer would not understand
    flags = options_class.flags()
    parameters = []
    for name in sorted(fields, key=lambda name: name in ModelOptions.model_fields):
        if name == "settings":
            parameters += _SETTINGS_PARAMETERS
        elif name in flags:
            parameters.append(_parameter_for(name, bare_types[name], fields[name], flags[name]))
    return parameters


def _parameter_for(name: str, field_type: Any, field: FieldInfo, flag: OptionInfo) -> inspect.Parameter:
    """Returns typer's parameter for one field.

    On the command line a dict is a repeated KEY=VALUE, and a field of any type is JSON text.
    """
    flag_type = field_type
    if get_origin(field_type) is dict:
        flag_type = list[str]
    elif field_type is Any:
        flag_type = str
    default = field.default
    if field.is_required():
        default = inspect.Parameter.empty
    elif get_origin(flag_type) is list:
        default = None  # so that a flag which is not given leaves the field's own default
    return inspect.Parameter(name, _KEYWORD_ONLY, default=default, annotation=Annotated[flag_type, flag])


def _spelling(name: str, flag: OptionInfo) -> str:
    """Returns the flag of the field `name` as it is typed, such as `--tag`."""
    if isinstance(flag.default, str):  # where typer.Option keeps its first argument
        return flag.default
    return "--" + name.replace("_", "-")
