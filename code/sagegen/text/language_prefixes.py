"""The languages of a model that has one pair of them, or a prefix for each, as T5 and Marian do."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sagegen.errors import RequestError, SettingsError, quote
from sagegen.parameters import Parameters
from sagegen.settings import Settings
from sagegen.settings.task import NEEDS_LANGUAGES, languages_of, pipeline_of
from sagegen.text.language_codes import find_code, is_one_language
from sagegen.text.vocabulary import Vocabulary
from sagegen.types import Message, TokenIds

_MARIAN_CODE = re.compile(r">>(.{1,32}?)<<")


@dataclass(frozen=True)
class _Direction:
    """One translation that a model offers, and the prefix that asks for it."""

    source: str | None  # None if the model reads a group of languages, and does not list them
    target: str
    prefix: str

    def reads(self, language: str) -> bool:
        """Returns whether a text in this language may be translated in this direction."""
        return self.source is None or bool(find_code(language, [self.source]))


class LanguagePrefixes:
    """Turns a request's `src_lang` and `tgt_lang` into the prefix that goes before its prompt."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        settings: Settings,
        task: str | None,
        prefix: str,
        task_prefixes: Mapping[str, str],
    ) -> None:
        """Lists the model's directions, from its tokenizer and its config's tasks, and picks the default.

        Raises SettingsError if the task names languages that the model lacks.
        """
        self._task = task
        self._task_prefix = prefix
        self._translates = pipeline_of(task) == "translation"
        self._directions = _marian_directions(vocabulary.tokenizer)
        self._reads_codes = any(direction.prefix for direction in self._directions)
        for name, entry_prefix in task_prefixes.items():
            # Without a prefix, only its other defaults can choose an entry's language. Those are the task's.
            if languages_of(name) and (entry_prefix or name == task):
                source, target = languages_of(name)
                self._directions.append(_Direction(source, target, entry_prefix or prefix))
        if settings.prompt_template:  # which takes the place of every prefix
            self._directions = [direction for direction in self._directions if not direction.prefix]
            self._reads_codes = False
            task = settings.task
        self._default = self._default_direction(task)

    def prefix(
        self, prompt: str | Sequence[Message] | TokenIds, asked: Parameters, merged: Parameters
    ) -> str:
        """Returns the text to put before this prompt to name its languages. Raises RequestError.

        `asked` has the request's own parameters, and `merged` has them with the defaults.
        """
        if self._reads_codes and self._starts_with_code(prompt, asked, merged):
            return ""
        if merged.src_lang or merged.tgt_lang:
            direction = self._asked_direction(merged.src_lang, merged.tgt_lang)
            if direction.prefix and isinstance(prompt, TokenIds):
                raise RequestError("tgt_lang: token ids get no prefix that names the language. Send text.")
            return direction.prefix
        if self._default:
            return self._default.prefix
        has_choice = len(self._directions) > 1 and not isinstance(prompt, TokenIds)
        if self._translates and has_choice and asked.forced_bos_token_id is None:
            raise RequestError(f"{NEEDS_LANGUAGES} {self._describe_directions()}")
        return self._task_prefix

    def apply(self, prompt: list[int], asked: Parameters, merged: Parameters) -> int | None:
        """Returns the answer's forced first token, if any. These models put no language token in `prompt`."""
        return merged.forced_bos_token_id

    def _default_direction(self, task: str | None) -> _Direction | None:
        """Returns the direction for a request that names no languages, or None if there is no default.

        Raises SettingsError if the task names languages that the model lacks.
        """
        if not languages_of(task):
            unprefixed = [direction for direction in self._directions if not direction.prefix]
            if unprefixed and not self._task_prefix:
                return unprefixed[0]
            return None
        source, target = languages_of(task)
        direction = self._find_direction(source, target)
        if direction and (direction.prefix or not self._task_prefix):
            return direction
        if self._directions and not self._task_prefix:
            raise SettingsError(
                f"task is {quote(task)}, but the model does not list these languages. "
                f"{self._describe_directions()} Name one of those. If it was trained for others, set task to "
                "text2text-generation, or give its instruction in prompt_template."
            )
        # The model says nothing of its languages, or the config has a prefix for whatever task is named.
        declared = _Direction(source, target, self._task_prefix)
        self._directions.insert(0, declared)
        return declared

    def _asked_direction(self, source: str | None, target: str | None) -> _Direction:
        """Returns the direction for a request's languages. Raises RequestError if the model has none."""
        given = {"src_lang": source, "tgt_lang": target}
        fields = " and ".join(f"{field} {quote(code)}" for field, code in given.items() if code)
        if self._task == "summarization":
            raise RequestError(f"{fields}: the task is summarization, which does not translate.")
        if not self._directions:
            raise RequestError(
                f"{fields}: no languages can be chosen, since the model lists none, or prompt_template "
                "replaces its prefixes. Leave that out, or name its pair in task, as in translation_en_to_fr."
            )
        if target is None:
            if self._default is None:
                raise RequestError(f"{NEEDS_LANGUAGES} {self._describe_directions()}")
            target = self._default.target
        direction = self._find_direction(source, target)
        if direction is None:
            raise RequestError(
                f"{fields}: the model does not list that translation. {self._describe_directions()}"
            )
        return direction

    def _find_direction(self, source: str | None, target: str) -> _Direction | None:
        """Returns the direction from `source` to `target`, or None if the model does not list it.

        If no source is given and several would do, the default's is taken. Raises RequestError if that is not
        among them.
        """
        directions = self._directions
        if source is not None:
            directions = [direction for direction in directions if direction.reads(source)]
        code = find_code(target, [direction.target for direction in directions])
        directions = [direction for direction in directions if direction.target == code]
        if source is None and len({direction.source for direction in directions}) > 1:
            directions = [
                direction
                for direction in directions
                if self._default and direction.source == self._default.source
            ]
            if not directions:
                raise RequestError(f"{NEEDS_LANGUAGES} {self._describe_directions()}")
        return next(iter(directions), None)

    def _starts_with_code(
        self, prompt: str | Sequence[Message] | TokenIds, asked: Parameters, merged: Parameters
    ) -> bool:
        """Returns whether the prompt starts with one of Marian's codes, such as `>>fra<<`.

        Raises RequestError if that code cannot be obeyed.
        """
        if isinstance(prompt, TokenIds):
            return False
        text = prompt if isinstance(prompt, str) else prompt[0]["content"]
        code = _MARIAN_CODE.match(text)
        if not code:
            return False
        direction = self._asked_direction(merged.src_lang, asked.tgt_lang or code[1])
        if direction.prefix.strip() != code[0]:
            raise RequestError(
                f"The prompt starts with {quote(code[0])}, which is not the model's code for "
                f"{quote(direction.target)}. Remove it, and send tgt_lang."
            )
        return True

    def _describe_directions(self) -> str:
        """Returns a sentence that lists what the model translates, for error messages."""
        targets = defaultdict(list)
        for direction in self._directions:
            targets[direction.source].append(direction.target)
        pairs = [
            f"from {source or 'several languages'} to {', '.join(dict.fromkeys(codes))}"
            for source, codes in targets.items()
        ]
        return f"It translates {'; '.join(pairs)}."


def _marian_directions(tokenizer: Any) -> list[_Direction]:
    """Returns the directions that a Marian tokenizer declares, or none for any other tokenizer.

    A Marian tokenizer names its source and its target. If that is a group, each member has a code.
    """
    source = getattr(tokenizer, "source_lang", None)
    target = getattr(tokenizer, "target_lang", None)
    codes = getattr(tokenizer, "supported_language_codes", [])
    if source and not is_one_language(source):
        source = None
    directions = [_Direction(source, code.strip("<>"), f"{code} ") for code in codes]
    if target and (len(codes) <= 1 or is_one_language(target)):
        directions.append(_Direction(source, target, ""))
    return directions
