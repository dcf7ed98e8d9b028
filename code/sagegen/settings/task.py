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
_TRANSLATION_TASK = re.compile(r"translation_([\w-]+?)_to_([\w-]+)")


def pipeline_of(task: str | None) -> str | None:
    """Returns the pipeline that a task names, as a key of TEXT_KEYS. Returns None for any other task."""
    if task in TEXT_KEYS:
        return task
    if _TRANSLATION_TASK.fullmatch(task or ""):
        return "translation"
    return None


def languages_of(task: str | None) -> tuple[str, ...]:
    """Returns the source and target languages of a task such as translation_en_to_de, or else ()."""
    translation = _TRANSLATION_TASK.fullmatch(task or "")
    if not translation or task == _ANY_LANGUAGES:
        return ()
    return translation.groups()


def check_task(task: str | None, *, seq2seq: bool = True) -> None:
    """Raises SettingsError unless sagegen's engine serves the task with this kind of model.

    It does not apply to a script with its own model, which may serve any task.
    """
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
