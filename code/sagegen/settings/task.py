"""The setting `task`: which of transformers 4's pipelines an endpoint answers as."""

import re

from sagegen.errors import SettingsError, quote, suggest

HF_TASK = "HF_TASK"  # the Hugging Face toolkits' variable for it
# These ask for nothing. "custom" is for an Inference Endpoint that runs a handler.py.
PLAIN_TASKS = (None, "text-generation", "custom")
TEXT_KEYS = {
    "text2text-generation": "generated_text",
    "summarization": "summary_text",
    "translation": "translation_text",
}
NEEDS_LANGUAGES = "This model translates between many languages, so send both src_lang and tgt_lang."
_ANY_LANGUAGES = "translation_xx_to_yy"  # taken to the letter, it leaves the languages to each request
_PAIR = re.compile(r"translation_([\w-]+?)_to_([\w-]+)")


def pipeline_of(task: str | None) -> str | None:
    """One of TEXT_KEYS, or None for any other task."""
    if task in TEXT_KEYS:
        return task
    if _PAIR.fullmatch(task or ""):
        return "translation"
    return None


def languages_of(task: str | None) -> tuple[str, ...]:
    """The source and the target, if the task names them."""
    pair = _PAIR.fullmatch(task or "")
    if not pair or task == _ANY_LANGUAGES:
        return ()
    return pair.groups()


def check_task(task: str | None, *, seq2seq: bool = True) -> None:
    """Only for sagegen's engine, since a script with its own model may serve any task."""
    if task in PLAIN_TASKS:
        return
    if not pipeline_of(task):
        known = ("text-generation", *TEXT_KEYS, _ANY_LANGUAGES)
        raise SettingsError(
            f"task (or {HF_TASK}) is {quote(task)}, and sagegen's engine serves only {', '.join(known)}."
            f"{suggest(str(task), known)}"
        )
    if not seq2seq:
        raise SettingsError(
            f"task (or {HF_TASK}) is {quote(task)}, which needs a seq2seq model, and this one is causal. "
            "Set task to text-generation."
        )
