"""Generation parameters as a request or a settings table gives them: every one optional."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    WithJsonSchema,
)
from pydantic_core import from_json

from sagegen.errors import RequestError, explain, quote, suggest

MAX_STOPS = 32
MAX_STOP_LENGTH = 256
MAX_BEAMS = 32
MAX_BEAM_END_TOKENS = 16  # a search ranks a candidate for each beam and end token
MAX_SEQUENCES = 128
MAX_TOP_TOKENS = 20
MAX_LISTED_TOKENS = 4096
MAX_GRAMMAR_LENGTH = 65_536

FLAG = TypeAdapter(bool)

ALIASES = {
    "sample": "do_sample",
    "stop_sequence": "stop",
    "stop_sequences": "stop",
    "stop_strings": "stop",
    "return_text": "return_full_text",
    "response_format": "grammar",
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "n": "num_return_sequences",
}

# Any of these turns sampling on, unless the same layer sets do_sample.
SAMPLING_NAMES = frozenset({"temperature", "top_p", "top_k", "min_p", "typical_p"})
# Two ways to set one limit: a layer that uses either hides both in the layers below.
SAME_LIMITS = (frozenset({"max_new_tokens", "max_length"}), frozenset({"min_new_tokens", "min_length"}))

# Features that sagegen lacks, with the values that ask for nothing. Any other value is refused.
_INERT_VALUES: dict[str, tuple[object, ...]] = {
    "watermark": (False,),
    "best_of": (1,),
    "num_beam_groups": (1,),
    "diversity_penalty": (0,),
    "penalty_alpha": (0,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "encoder_repetition_penalty": (1,),
    "guidance_scale": (1,),
    "force_words_ids": ([],),
    "tools": ([],),
    "token_healing": (False,),
    "exponential_decay_length_penalty": (None,),
    "top_h": (None,),
    "dola_layers": (None,),
    "watermarking_config": (None,),
    "constraints": ([],),
    "forced_decoder_ids": ([],),
    "decoder_start_token_id": (None,),
    "return_tensors": (False,),
    "output_scores": (False,),
    "return_dict_in_generate": (False,),
}
# No value of these can change an answer: nothing is padded, and the cache is exact.
_ALWAYS_INERT = ("use_cache", "pad_token_id")


def normalize_key(key: object) -> str:
    """Returns a key in one spelling: `Max new tokens ` and `max-new-tokens` as `max_new_tokens`."""
    return "_".join(str(key)[:100].lower().replace("-", " ").split())


def normalize_keys(*tables: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the tables as one, with one spelling for each key and no nulls. Raises RequestError."""
    merged: dict[str, Any] = {}
    for table in tables:
        for key, value in table.items():
            if value is None:
                continue
            name = normalize_key(key)
            earlier = merged.setdefault(name, value)
            if earlier is not value and earlier != value:
                raise RequestError(f"{quote(name)} is given twice, with different values; keep one.")
    return merged


def refuse_flag(value: object) -> object:
    """Refuses true and false in a number's place, which pydantic would read as 1 and 0."""
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _as_list(value: object) -> object:
    """Returns a single text or number as a list of one."""
    return [value] if isinstance(value, str | int) else value


def encodable(text: str, field: str = "") -> str:
    """Returns the text, or raises RequestError if JSON can spell it but UTF-8 cannot.

    Inside a validator `field` is left out, since pydantic names it.
    """
    try:
        text.encode()
    except UnicodeEncodeError as error:
        fault = f"character {error.start} is half of a surrogate pair, not text"
        message = f"{field}: {fault}." if field else fault
        raise RequestError(message) from None
    return text


def _read_early_stopping(value: object) -> object:
    """Returns "true" and "false" as flags, and any other value as it is."""
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return value.lower() == "true"
    return value


def _read_truncation(value: object) -> object:
    """Returns a flag, also for a strategy's name. A prompt is one text, so only_second cuts nothing."""
    names = {"longest_first": True, "only_first": True, "only_second": False, "do_not_truncate": False}
    try:
        return FLAG.validate_python(names.get(str(value).lower(), value))
    except ValidationError:
        raise ValueError(f"must be true, false or one of {', '.join(names)}") from None


def _read_biases(value: object) -> object:
    """Returns `logit_bias` keyed by text, as JSON and TOML have it. It may come as JSON text itself."""
    if isinstance(value, str):
        value = from_json(encodable(value))
    if not isinstance(value, Mapping):
        return value
    if len(value) > MAX_LISTED_TOKENS:
        raise ValueError(f"may have at most {MAX_LISTED_TOKENS:,} tokens")
    return {str(token): bias for token, bias in value.items()}


def _read_phrase_biases(value: object) -> object:
    """Returns `sequence_bias` as pairs. transformers also takes it as a dict with tuples for keys."""
    return list(value.items()) if isinstance(value, Mapping) else value


Text = Annotated[str, AfterValidator(encodable)]
_Integer = Annotated[int, BeforeValidator(refuse_flag)]
_Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(refuse_flag)]
_Count = Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(refuse_flag)]
# A list stops at its first fault, since building a million findings takes seconds.
_TokenIds = Annotated[
    list[_Count], Field(max_length=MAX_LISTED_TOKENS, fail_fast=True), BeforeValidator(_as_list)
]
_Phrase = Annotated[list[_Count], Field(min_length=1, max_length=64, fail_fast=True)]
_Phrases = Annotated[list[_Phrase], Field(max_length=MAX_LISTED_TOKENS, fail_fast=True)]
_Biases = Annotated[
    dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[_Number, Field(ge=-100, le=100)]],
    BeforeValidator(_read_biases),
]
_PhraseBias = Annotated[float, Field(le=1e9), BeforeValidator(refuse_flag)]  # minus infinity is a ban
_PhraseBiases = Annotated[
    list[tuple[_Phrase, _PhraseBias]],
    Field(max_length=MAX_LISTED_TOKENS, fail_fast=True),
    BeforeValidator(_read_phrase_biases),
]
_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH), AfterValidator(encodable)]


class Grammar(BaseModel):
    """What the output must match. `value` is a JSON schema, as text, or a regular expression."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    type: Literal["json", "regex"]
    value: Text


# The keys that each type of grammar has. OpenAI's clients may put `strict` and `name` beside the schema.
_GRAMMAR_KEYS = {
    "json": ("value",),
    "json_schema": ("json_schema", "value", "strict", "name"),
    "json_object": ("schema", "value"),
    "regex": ("value",),
    "text": (),
}


def _read_grammar(given: object) -> object:
    """Returns TGI's `grammar` or OpenAI's `response_format` as the fields of a Grammar, or None for text."""
    if not isinstance(given, Mapping):
        return given
    kind = given.get("type")
    if not isinstance(kind, str) or kind not in _GRAMMAR_KEYS:
        raise ValueError("its type must be json, json_schema, json_object, regex or text")
    for key, value in given.items():
        if value is not None and key != "type" and key not in _GRAMMAR_KEYS[kind]:
            raise ValueError(f"{quote(key)} would have no effect with the type {kind}")
    if kind == "text":
        return None
    source = given.get("value") if kind == "regex" else _schema_text(kind, given)
    if not isinstance(source, str):
        raise ValueError("needs a JSON schema or a regular expression as its value")
    if len(source) > MAX_GRAMMAR_LENGTH:
        raise ValueError(f"has {len(source):,} characters, over the limit of {MAX_GRAMMAR_LENGTH:,}")
    if kind == "regex":
        return {"type": "regex", "value": source}
    return {"type": "json", "value": source}


def _schema_text(kind: str, given: Mapping[str, Any]) -> object:
    """Returns a grammar's JSON schema as text, from wherever its type keeps it, or else the wrong value."""
    schema = given.get("value")
    if kind == "json_object":
        schema = schema or given.get("schema") or {"type": "object"}
    elif kind == "json_schema":
        schema = given.get("json_schema", schema)
        if isinstance(schema, Mapping) and ("schema" in schema or "name" in schema):
            schema = schema.get("schema")
    if isinstance(schema, Mapping):
        return json.dumps(schema)
    return schema


_AnyGrammar = Annotated[
    Grammar | None,
    BeforeValidator(_read_grammar),
    WithJsonSchema({"type": "object", "description": "TGI's grammar, or OpenAI's response_format."}),
]


class Parameters(BaseModel):
    """One layer of parameters. None means that the next layer decides."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    max_new_tokens: _Count | None = Field(default=None, ge=1)
    max_length: _Count | None = Field(default=None, ge=1, description="Counts a causal model's prompt too.")
    min_new_tokens: _Count | None = None
    min_length: _Count | None = None
    max_time: _Number | None = Field(default=None, gt=0, description="In seconds. The text so far returns.")

    do_sample: bool | None = Field(default=None, description="A temperature or a filter implies it.")
    temperature: _Number | None = Field(default=None, ge=0, le=1e6, description="0 is greedy.")
    top_p: _Number | None = Field(default=None, ge=0, le=1)
    top_k: _Integer | None = Field(default=None, ge=-1, description="0 and -1 are off.")
    min_p: _Number | None = Field(default=None, ge=0, le=1)
    typical_p: _Number | None = Field(default=None, gt=0, le=1)
    seed: _Integer | None = Field(default=None, ge=-(2**63), lt=2**64)

    repetition_penalty: _Number | None = Field(default=None, ge=1e-3, le=1e3)
    frequency_penalty: _Number | None = Field(default=None, ge=-2, le=2)
    presence_penalty: _Number | None = Field(default=None, ge=-2, le=2)
    logit_bias: _Biases | None = None
    sequence_bias: _PhraseBiases | None = None
    no_repeat_ngram_size: _Count | None = None
    encoder_no_repeat_ngram_size: _Count | None = None
    bad_words_ids: _Phrases | None = None
    suppress_tokens: _TokenIds | None = None
    begin_suppress_tokens: _TokenIds | None = None
    forced_bos_token_id: _Count | None = None
    forced_eos_token_id: _TokenIds | None = None
    grammar: _AnyGrammar = None

    num_beams: _Count | None = Field(default=None, ge=1, le=MAX_BEAMS)
    length_penalty: _Number | None = Field(default=None, ge=-10, le=10)
    early_stopping: Annotated[Literal[True, False, "never"] | None, BeforeValidator(_read_early_stopping)] = (
        None
    )
    renormalize_logits: bool | None = None
    num_return_sequences: _Count | None = Field(default=None, ge=1, le=MAX_SEQUENCES)

    stop: Annotated[list[_Stop], Field(max_length=MAX_STOPS), BeforeValidator(_as_list)] | None = None
    eos_token_id: _TokenIds | None = None
    ignore_eos: bool | None = None

    truncate: _Count | None = Field(default=None, ge=1, description="Keeps the prompt's last tokens.")
    truncation: Annotated[bool, BeforeValidator(_read_truncation)] | None = None
    return_full_text: bool | None = None
    clean_up_tokenization_spaces: bool | None = None
    skip_special_tokens: bool | None = None
    split_special_tokens: bool | None = Field(default=None, description="A prompt spells no control token.")
    details: bool | None = Field(default=None, description="Lists the tokens, with log-probabilities.")
    decoder_input_details: bool | None = Field(default=None, description="Scores the prompt too.")
    top_n_tokens: _Count | None = Field(default=None, le=MAX_TOP_TOKENS)
    adapter_id: Text | None = None
    src_lang: Text | None = None
    tgt_lang: Text | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """Validates parameters in any of their spellings. Raises RequestError."""
        values: dict[str, Any] = {}
        spellings: dict[str, str] = {}
        for key, value in given.items():
            if key not in PARAMETER_NAMES:
                raise RequestError(f"{quote(key)} is not a parameter.{suggest(str(key), PARAMETER_NAMES)}")
            if value is None or key in _ALWAYS_INERT:
                continue
            if key in _INERT_VALUES:
                require_inert(key, value, _INERT_VALUES[key])
                continue
            name = ALIASES.get(key, key)
            if name in values and values[name] != value:
                raise RequestError(
                    f"{spellings[name]} and {key} are one parameter but differ; send only one."
                )
            values[name] = value
            spellings[name] = key
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            message = explain(error)
            for name, key in spellings.items():
                message = message.replace(f"{name}:", f"{key}:")
            raise RequestError(message) from None

    def given(self) -> dict[str, Any]:
        """Returns the parameters that this layer sets, by name."""
        return {name: value for name, value in vars(self).items() if value is not None}


def is_inert(key: str, value: object) -> bool:
    """Returns False for a value that asks for a feature that sagegen lacks, and True for any other."""
    return key not in _INERT_VALUES or _is_among(value, _INERT_VALUES[key])


def require_inert(key: str, value: object, inert: Sequence[object]) -> None:
    """Refuses a feature that sagegen lacks. Only null and the `inert` values, which ask for none, pass."""
    if value is not None and not _is_among(value, inert):
        raise RequestError(
            f"{key}: {quote(value)} is not supported; leave it out or send {json.dumps(inert[0])}."
        )


def _is_among(value: object, options: Sequence[object]) -> bool:
    """Returns whether the value is one of the options, also as the text of a table's cell or a variable."""
    return value in options or (isinstance(value, str) and value.lower() in map(json.dumps, options))


PARAMETER_NAMES = frozenset((*Parameters.model_fields, *ALIASES, *_INERT_VALUES, *_ALWAYS_INERT))
