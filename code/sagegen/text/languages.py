"""`src_lang` and `tgt_lang`. A request gets the languages that it names, or is refused."""

from collections.abc import Mapping

from sagegen.settings import Settings
from sagegen.text.language_prefixes import LanguagePrefixes
from sagegen.text.language_tokens import LanguageTokens, language_tokens
from sagegen.text.vocabulary import Vocabulary

# Both have `prefix`, to call before a prompt is encoded, and `apply`, to call with its tokens.
Languages = LanguageTokens | LanguagePrefixes


def languages_for(
    vocabulary: Vocabulary,
    settings: Settings,
    task: str | None,
    prefix: str,
    task_prefixes: Mapping[str, str],
) -> Languages:
    """Returns what applies a request's languages for this model: by tokens, or else by prefixes.

    `task` and `prefix` are what the config makes of the setting `task`, and `task_prefixes` has the prefix of
    each entry in its `task_specific_params`. Raises SettingsError if the task names languages that the model
    lacks.
    """
    tokens = language_tokens(vocabulary)
    before, after = vocabulary.surround([])
    for place, added in ((0, before[:1]), (-1, after[-1:])):
        if not set(added).isdisjoint(tokens.values()):  # the tokenizer's default language
            return LanguageTokens(tokens, place, task, prefix)
    return LanguagePrefixes(vocabulary, settings, task, prefix, task_prefixes)
