"""The languages of NLLB, M2M100 and mBART: one token in the prompt, and one that starts the answer."""

from sagegen.errors import RequestError, quote, suggest
from sagegen.parameters import Parameters
from sagegen.settings.task import NEEDS_LANGUAGES, languages_of, pipeline_of
from sagegen.text.language_codes import find_code
from sagegen.text.vocabulary import Vocabulary


class LanguageTokens:
    """Leaves the tokenizer's own `src_lang` alone, since requests in other languages share it."""

    def __init__(self, tokens: dict[str, int], place: int, task: str | None, prefix: str) -> None:
        """`place` is where the source's token stands in a prompt."""
        self._tokens = tokens
        self._place = place
        self._prefix = prefix
        self._translates = pipeline_of(task) == "translation"
        self._task_codes = dict(zip(("src_lang", "tgt_lang"), languages_of(task), strict=False))
        self._listing = f"Its {len(tokens)} languages are {', '.join(tokens)}."

    def prefix(self, prompt: object, asked: Parameters, merged: Parameters) -> str:
        """The task's prefix, which is the same in every language."""
        return self._prefix

    def apply(self, prompt: list[int], asked: Parameters, merged: Parameters) -> int | None:
        """Writes the source into `prompt`, and returns the answer's first token. Raises RequestError."""
        is_forced = asked.forced_bos_token_id is not None
        if asked.tgt_lang and is_forced:
            raise RequestError("tgt_lang and forced_bos_token_id both choose the language; send only one.")
        source = self._token("src_lang", merged.src_lang, is_forced)
        target = self._token("tgt_lang", merged.tgt_lang, is_forced)
        if self._translates and merged.forced_bos_token_id is None and None in (source, target):
            raise RequestError(f"{NEEDS_LANGUAGES} {self._listing}")
        if source is not None:
            if prompt[self._place] not in self._tokens.values():
                raise RequestError("src_lang: the prompt's tokens have no language to replace. Send text.")
            prompt[self._place] = source
        if is_forced or target is None:
            return merged.forced_bos_token_id
        return target

    def _token(self, field: str, given: str | None, is_forced: bool) -> int | None:
        """The token of the given language, or else of the task's."""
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
    """Each language's token, by its code."""
    if not vocabulary.multilingual:
        return {}
    # NLLB's has no table, and a fine-tuned model may have added a language.
    special = {text: token for token, text in sorted(vocabulary.special.items()) if not text.startswith("<")}
    tokens = getattr(vocabulary.tokenizer, "lang_code_to_id", {}) | special
    return {code.strip("_"): token for code, token in tokens.items()}
