"""The languages of NLLB, M2M100 and mBART: one token in the prompt, and one that starts the answer."""

from sagegen.errors import RequestError, quote, suggest
from sagegen.parameters import Parameters
from sagegen.settings.task import NEEDS_LANGUAGES, languages_of, pipeline_of
from sagegen.text.language_codes import find_code
from sagegen.text.vocabulary import Vocabulary


class LanguageTokens:
    """Turns a request's `src_lang` and `tgt_lang` into the model's language tokens.

    It leaves the tokenizer's own `src_lang` alone, since requests in other languages share it.
    """

    def __init__(self, tokens: dict[str, int], place: int, task: str | None, prefix: str) -> None:
        """Takes each language's token by its code, and the `place` of the source's token in a prompt."""
        self._tokens = tokens
        self._place = place
        self._prefix = prefix
        self._translates = pipeline_of(task) == "translation"
        self._task_codes = dict(zip(("src_lang", "tgt_lang"), languages_of(task), strict=False))
        self._listing = f"Its {len(tokens)} languages are {', '.join(tokens)}."

    def prefix(self, prompt: object, asked: Parameters, merged: Parameters) -> str:
        """Returns the task's prefix, which is the same in every language."""
        return self._prefix

    def apply(self, prompt: list[int], asked: Parameters, merged: Parameters) -> int | None:
        """Writes the source language's token into `prompt`, and returns the answer's forced first token.

        `asked` has the request's own parameters, and `merged` has them with the defaults. Raises RequestError
        for a language that is unknown or missing.
        """
        is_forced = asked.forced_bos_token_id is not None
        if asked.tgt_lang and is_forced:
            raise RequestError("tgt_lang and forced_bos_token_id both choose the language; send only one.")
        source = self._language_token("src_lang", merged.src_lang, is_forced)
        target = self._language_token("tgt_lang", merged.tgt_lang, is_forced)
        if self._translates and merged.forced_bos_token_id is None and None in (source, target):
            raise RequestError(f"{NEEDS_LANGUAGES} {self._listing}")
        if source is not None:
            if prompt[self._place] not in self._tokens.values():
                raise RequestError("src_lang: the prompt's tokens have no language to replace. Send text.")
            prompt[self._place] = source
        if is_forced or target is None:
            return merged.forced_bos_token_id
        return target

    def _language_token(self, field: str, given: str | None, is_forced: bool) -> int | None:
        """Returns the token of the language `given` in this field, or else of the task's, or else None.

        Raises RequestError if the model lacks that language. `is_forced` says that the request has a
        forced_bos_token_id, which excuses an unknown language in the task.
        """
        asked = given or self._task_codes.get(field)
        if asked is None:
            return None
        code = find_code(asked, self._tokens)
        if code is not None:
            return self._tokens[code]
        if given is None and is_forced:
            return None  # a task may name languages that every request replaces
        origin = field if given else f"{field}, from the task"
        raise RequestError(
            f"{origin}: {quote(asked)} is not a language of this model.{suggest(asked, self._tokens)} "
            f"{NEEDS_LANGUAGES} {self._listing}"
        )


def language_tokens(vocabulary: Vocabulary) -> dict[str, int]:
    """Returns each language's token by its code, or nothing if the model has no such tokens."""
    if not vocabulary.multilingual:
        return {}
    # NLLB's has no table, and a fine-tuned model may have added a language.
    special = {text: token for token, text in sorted(vocabulary.special.items()) if not text.startswith("<")}
    tokens = getattr(vocabulary.tokenizer, "lang_code_to_id", {}) | special
    return {code.strip("_"): token for code, token in tokens.items()}
