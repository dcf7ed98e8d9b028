"""How the model is prompted and decoded. An adapter may bring its own chat template and generation config."""

import json
import weakref
from dataclasses import dataclass
from pathlib import Path

from sagegen.models.defaults import Defaults
from sagegen.parameters import Parameters
from sagegen.sources import Source
from sagegen.sources.chat_template import ChatTemplate, read_chat_template
from sagegen.text.prompts import Prompts
from sagegen.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class Profile:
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

    def of(self, name: str | None) -> Profile:
        """For an adapter that came with the model. None is a request that names no adapter."""
        source = self._source
        if name is not None:
            return self.of_adapter(source.adapters[name])
        if source.adapter is None:
            return self._profile(None, self._defaults)
        template = None if source.settings.tokenizer else read_chat_template(source.adapter)
        return self._profile(template, self._defaults.of_adapter(source.adapter, source.settings))

    def of_adapter(self, folder: Path) -> Profile:
        """For a named adapter, which has the base's where it brings none of its own. Raises LoadError."""
        source = self._source
        template = read_chat_template(folder)
        if template is None and source.tokenizer == source.adapter:
            template = read_chat_template(source.weights)
        return self._profile(template, self._defaults.of_adapter(folder, source.settings))

    def _profile(self, template: ChatTemplate | None, defaults: Defaults) -> Profile:
        """A `template` of None is the tokenizer's."""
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
