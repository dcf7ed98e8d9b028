"""A model's generation defaults. Each one that changes answers is applied, or stops the start."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from sagegen.errors import LoadError, RequestError, quote
from sagegen.parameters import ALIASES, Parameters, is_inert
from sagegen.settings import Settings
from sagegen.settings.task import check_task, pipeline_of
from sagegen.sources.files import CONFIG, GENERATION_CONFIG, read_json

logger = logging.getLogger(__name__)

GENERATION_KEYS = frozenset(GenerationConfig().to_dict()) | {"forced_decoder_ids"}
_LIBRARY_MAX_LENGTH = 20  # old checkpoints saved transformers' own default, which nobody chose
# A request is refused for these. As defaults they are read apart, or change no text by themselves.
_NO_PARAMETERS = ("decoder_start_token_id", "diversity_penalty", "output_scores", "return_dict_in_generate")


@dataclass(frozen=True)
class Defaults:
    """What a model's files give each request that does not say otherwise."""

    parameters: Parameters
    decoder_start: int | None  # None for a causal model
    task: str | None = None  # the setting's, with the languages that the config gives a bare "translation"
    prefix: str = ""
    task_prefixes: Mapping[str, str] = field(default_factory=dict)  # of each task that the config lists
    overrides: Mapping[str, Any] = field(default_factory=dict)  # the task's and [config]'s, over any file

    def of_adapter(self, folder: Path, settings: Settings) -> "Defaults":
        """Returns an adapter's defaults: its own generation config, if it has one, replaces the model's."""
        file = folder / GENERATION_CONFIG
        if not file.is_file():
            return self
        stored = _without_nulls(read_json(file) | dict(self.overrides))
        stored.setdefault("eos_token_id", self.parameters.eos_token_id)
        start = self.decoder_start
        if start is not None:
            start = _checked_start(stored.get("decoder_start_token_id", start), folder)
        parameters = _parse_parameters(stored, file, self.task, settings)
        return replace(self, parameters=parameters, decoder_start=start)


def generation_defaults(folder: Path, config: Any, settings: Settings) -> Defaults:
    """Reads the defaults of the model in `folder`. Older checkpoints keep them in config.json."""
    file = folder / GENERATION_CONFIG
    if file.exists():
        stored = read_json(file)
    else:  # where a key such as `seed` belongs to training
        file = folder / CONFIG
        stored = {key: value for key, value in read_json(file).items() if key in GENERATION_KEYS}
    task, prefix, task_parameters = _task_defaults(config, settings.task)
    overrides = task_parameters | settings.config
    stored = _without_nulls(stored | overrides)
    stored.setdefault("eos_token_id", getattr(config, "eos_token_id", None))

    start = None
    if config.is_encoder_decoder:
        start = _checked_start(_find_decoder_start(stored, config), folder)
    parameters = _parse_parameters(stored, file, task, settings)
    return Defaults(
        parameters=parameters,
        decoder_start=start,
        task=task,
        prefix=prefix,
        task_prefixes=_task_prefixes(config),
        overrides=overrides,
    )


def _find_decoder_start(stored: Mapping[str, Any], config: Any) -> object:
    """Returns the token that a seq2seq model's decoder starts from, or None if neither file names one."""
    for key in ("decoder_start_token_id", "bos_token_id"):
        token = stored.get(key, getattr(config, key, None))
        if token is not None:
            return token
    return None


def _without_nulls(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in stored.items() if value is not None}


def _checked_start(token: object, folder: Path) -> int:
    """Returns the decoder's start token. Raises LoadError if it is not a token's id."""
    if not isinstance(token, int) or token < 0:
        raise LoadError(f"The model in {folder} has no decoder_start_token_id; set it under [config].")
    return token


def _parse_parameters(stored: dict[str, Any], file: Path, task: str | None, settings: Settings) -> Parameters:
    """Returns the generation parameters in a file. Raises LoadError for one that cannot be applied."""
    if stored.get("max_length") == _LIBRARY_MAX_LENGTH:
        del stored["max_length"]
    if task and "max_length" not in stored:  # what a pipeline's callers got
        stored.setdefault("max_new_tokens", _LIBRARY_MAX_LENGTH)

    applied: dict[str, Any] = {}
    for key, value in stored.items():
        if key in Parameters.model_fields or key == "stop_strings":
            try:
                applied |= Parameters.parse({key: value}).given()
            except RequestError as error:
                name = ALIASES.get(key, key)
                if name not in settings.parameters.given():
                    raise LoadError(
                        f"A generation default in {file} cannot be applied. {error} Mend the file, or give "
                        f"another value with `--set parameters.{name}=VALUE`."
                    ) from None
        elif _is_unimplemented(key, value):
            raise LoadError(
                f"{file} sets {key} to {quote(value)}, which can change the model's answers and which "
                f"sagegen lacks. To serve the model without it, pass `--set config.{key}=false`."
            )
    return Parameters(**applied)


def _is_unimplemented(key: str, value: object) -> bool:
    """Returns whether a default asks for a rule of transformers' that sagegen lacks. False turns any off."""
    if key not in GENERATION_KEYS or key in _NO_PARAMETERS or value is False:
        return False
    return not is_inert(key, value)


def _task_defaults(config: Any, task: str | None) -> tuple[str | None, str, dict[str, Any]]:
    """Returns the task's full name, prefix and parameters, as transformers 4's pipelines read them."""
    check_task(task, seq2seq=config.is_encoder_decoder)
    if not pipeline_of(task):
        return None, "", {}
    tables = getattr(config, "task_specific_params", None) or {}
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise LoadError(f"task_specific_params must hold an object for each task; got {quote(tables)}.")
    if task == "translation":
        task = next((name for name in tables if pipeline_of(name) == task), task)
    parameters = dict(tables.get(task, {}))
    prefix = parameters.pop("prefix", getattr(config, "prefix", None)) or ""
    if not isinstance(prefix, str):
        raise LoadError(f"The config's prefix for {task} must be text; got {quote(prefix)}.")
    logger.info("The task is %s, with the prefix %r.", task, prefix)
    return task, prefix, parameters


def _task_prefixes(config: Any) -> dict[str, str]:
    """Returns the prefix of each task that a seq2seq model's config lists."""
    tables = getattr(config, "task_specific_params", None)
    if not config.is_encoder_decoder or not isinstance(tables, dict):
        return {}
    return {task: str(table.get("prefix") or "") for task, table in tables.items() if isinstance(table, dict)}
