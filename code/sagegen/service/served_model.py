"""The loaded model as requests are checked against it."""

from sagegen.models.loader import LoadedModel
from sagegen.sources import Source
from sagegen.text.grammar import Grammars
from sagegen.text.languages import languages_for
from sagegen.text.vocabulary import Vocabulary


class ServedModel:
    """Holds what is the same for every request: the model's limits, its text tools and the settings."""

    def __init__(self, model: LoadedModel, vocabulary: Vocabulary, source: Source) -> None:
        defaults = model.defaults
        self.settings = source.settings
        self.vocabulary = vocabulary
        self.runner = model.runner
        self.window = model.window
        self.seq2seq = defaults.decoder_start is not None
        self.grammars = Grammars(vocabulary, model.runner.vocabulary)
        self.languages = languages_for(
            vocabulary, source.settings, defaults.task, defaults.prefix, defaults.task_prefixes
        )
        user_parameters = source.chosen.get("parameters", {})  # without the preset's
        self.user_set_length = bool(
            user_parameters.get("max_new_tokens") or user_parameters.get("max_length")
        )
