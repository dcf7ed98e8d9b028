"""How the model is prompted and decoded. An adapter may bring its own chat template and generation config."""

import json
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from sagegen.errors import LoadError, quote
from sagegen.models.defaults import Defaults
from sagegen.parameters import Parameters
from sagegen.sources import Source
from sagegen.sources.chat_template import (
    ChatTemplate,
    read_added_tokens,
    read_chat_template,
    read_named_tokens,
)
from sagegen.text.prompts import Prompts
from sagegen.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class Profile:
    """How the model, or one of its adapters, is prompted and what it decodes with by default."""

    vocabulary: Vocabulary  # with its chat template
    prompts: Prompts
    parameters: Parameters  # the lowest layer
    decoder_start: int | None  # None for a causal model


class Profiles:
    """Makes the model's profile, and each adapter's."""

    def __init__(self, source: Source, vocabulary: Vocabulary, defaults: Defaults) -> None:
        self._source = source
        self._vocabulary = vocabulary
        self._defaults = defaults
        # By chat template. Most adapters were saved with their base's.
        self._prompts: weakref.WeakValueDictionary[str, Prompts] = weakref.WeakValueDictionary()

    def for_name(self, name: str | None) -> Profile:
        """Returns the profile of an adapter that came with the model, or for None that of the model."""
        source = self._source
        if name is not None:
            return self.for_adapter(source.adapters[name])
        if source.adapter is None:
            return self._make_profile(None, self._defaults)
        has_chosen_tokenizer = source.settings.tokenizer and source.tokenizer != source.weights
        if has_chosen_tokenizer or source.tokenizer == source.adapter:  # which then has the template too
            return self._make_profile(None, self._defaults.of_adapter(source.adapter, source.settings))
        return self.for_adapter(source.adapter)

    def for_adapter(self, folder: Path) -> Profile:
        """Returns the profile of the adapter in a folder. What it lacks is the base's. Raises LoadError."""
        source = self._source
        template = read_chat_template(folder)
        if template is None and source.tokenizer == source.adapter:
            template = read_chat_template(source.weights)
        tokenizer = self._vocabulary.tokenizer
        named_tokens = {
            name: text for name, text in read_named_tokens(folder).items() if text != getattr(tokenizer, name)
        }
        tokens_in_template = {text for text in read_added_tokens(folder) if text in str(template or "")}
        needed_tokens = sorted({*named_tokens.values(), *tokens_in_template})
        ids = {text: self._token_id(text, folder) for text in needed_tokens}

        defaults = self._defaults.of_adapter(folder, source.settings)
        if "eos_token" in named_tokens:  # what it was trained to end with
            ends = [*(defaults.parameters.eos_token_id or []), ids[named_tokens["eos_token"]]]
            parameters = defaults.parameters.model_copy(update={"eos_token_id": list(dict.fromkeys(ends))})
            defaults = replace(defaults, parameters=parameters)
        if named_tokens and (template or tokenizer.chat_template):
            template = _with_variables(template or tokenizer.chat_template, named_tokens)
        return self._make_profile(template, defaults)

    def _token_id(self, text: str, folder: Path) -> int:
        """Returns the id of a token that the adapter's template or tokenizer names. Raises LoadError."""
        tokenizer = self._vocabulary.tokenizer
        token: int | None = tokenizer.convert_tokens_to_ids(text)
        if token is None or tokenizer.convert_ids_to_tokens(token) != text:
            raise LoadError(
                f"The adapter in {folder} is prompted with the token {quote(text)}, which its base lacks. "
                "Serve it alone, as MODEL, with its own tokenizer."
            )
        return token

    def _make_profile(self, template: ChatTemplate | None, defaults: Defaults) -> Profile:
        """Returns the profile with this template, or for None the tokenizer's, and these defaults."""
        tokenizer = self._vocabulary.tokenizer
        template = template or tokenizer.chat_template
        key = json.dumps(template, sort_keys=True)
        vocabulary = self._vocabulary.with_chat_template(template)
        prompts = self._prompts.get(key)
        if prompts is None:
            prompts = Prompts(vocabulary, self._source.settings, defaults.prefix)
            self._prompts[key] = prompts

        parameters = defaults.parameters
        if parameters.eos_token_id is None and tokenizer.eos_token_id is not None:
            parameters = parameters.model_copy(update={"eos_token_id": [tokenizer.eos_token_id]})
        return Profile(vocabulary, prompts, parameters, defaults.decoder_start)


def _with_variables(template: ChatTemplate, variables: Mapping[str, str]) -> ChatTemplate:
    """Returns the template with its own values for some of the variables that transformers gives it."""
    start = "".join(f"{{% set {name} = {json.dumps(text)} %}}" for name, text in variables.items())
    start += "{{ '' }}"  # or else Jinja would trim a line end that the template starts with
    if isinstance(template, str):
        return start + template
    return {name: start + text for name, text in template.items()}
