"""Writes a chat as one text: by the model's chat template, or plainly and inside any `prompt_template`."""

import functools
import re
from collections.abc import Sequence

from sagegen.errors import RequestError, quote, suggest
from sagegen.settings import Settings
from sagegen.text import messages as rewrite
from sagegen.text import probes
from sagegen.text.control_tokens import ESCAPED_MARK, MARK, ControlTokens, unmark
from sagegen.text.probes import EndOfTurn, Variables
from sagegen.text.template_variables import refuse_reserved, refuse_unused, variable_names
from sagegen.text.tool_calls import MARKERS, PLAIN
from sagegen.text.vocabulary import Vocabulary
from sagegen.types import Ending, Message, ReplyFormat

ESCAPES = {"\n": "\\n", "\t": "\\t"}
_ROLES = ("system", "user", "assistant", "tool", "function")  # OpenAI's
_STATEMENT = re.compile(r"\{%.*?%\}", re.DOTALL)
_QUOTED_WORD = re.compile(r"""['"]([a-z_]+)['"]""")
# A message's keys, as in message['content'], message.get('content') and 'content' in message.
_KEY = re.compile(r"""[\w\]]\[['"]\w+['"]\]|\.get\(['"]\w+['"]|['"]\w+['"] (?:not )?in (?!\S*role)""")
_REASONING = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
_CACHED_OUTLINES = 64


class Template:
    """Writes and encodes chats in one model's format, and knows what its chat template does."""

    def __init__(self, vocabulary: Vocabulary, settings: Settings) -> None:
        self._vocabulary = vocabulary
        self._settings = settings
        source = vocabulary.tokenizer.chat_template or ""
        if isinstance(source, dict):
            source = "".join(source.values())
        self.controls = ControlTokens(vocabulary, source + (settings.prompt_template or ""))
        self._has_chat_template = bool(source)
        if settings.prompt_template:
            source = ""
        self._source = source  # empty unless chats go through the model's template
        self._roles = {*_ROLES, *_named_roles(source)}
        self._reasoning = _reasoning_markers(source)
        added = vocabulary.tokenizer.get_added_vocab()
        self.markers: dict[str, int] = {
            marker: added[marker] for marker in (*MARKERS, *self._reasoning) if marker in added
        }
        self._writes_name = functools.cache(functools.partial(probes.writes_name, self._write))
        self._first_left_out = functools.lru_cache(_CACHED_OUTLINES)(
            functools.partial(probes.first_left_out, self._write)
        )

    @functools.cached_property
    def end_of_turn(self) -> EndOfTurn:
        """Returns how the model's chat template ends a reply, even if `prompt_template` replaces it."""
        if not self._has_chat_template:
            return EndOfTurn()
        return probes.end_of_turn(self._apply_chat_template, self.controls)

    @functools.cached_property
    def is_models_format(self) -> bool:
        """Returns whether chats get the model's template, or a `prompt_template` that ends turns alike."""
        if self._source:
            return True
        template = self._settings.prompt_template or ""
        tokens = {self.controls.ids[token] for token in self.controls.find(template)}
        if not tokens.isdisjoint(self.end_of_turn.tokens):
            return True
        return any(text in template for text in self.end_of_turn.texts)

    def stops(self, messages: Sequence[Message]) -> tuple[str, ...]:
        """Returns the plain texts that end the reply to this chat."""
        if self.is_models_format:
            return self.end_of_turn.texts
        if _is_lone_question(messages):
            return ()
        return ("\nUser:",)

    def reply_format(self, text: str, ending: Ending, has_tools: bool) -> ReplyFormat:
        """Returns how the model will mark reasoning and tool calls, in its reply to `encode`'s `text`."""
        begin = self._reasoning[0]
        opened = bool(begin) and ending == "reply" and text.rstrip().endswith(begin)
        calls = None
        if has_tools:
            calls = self._call_format or PLAIN
        return ReplyFormat(calls=calls, reasoning=self._reasoning, in_reasoning=opened)

    def unused(self, variables: Variables) -> list[str]:
        """Returns the names of the variables that the template does not read, and that may be left out.

        Raises RequestError for one that asks for something, or that transformers takes for its own option.
        """
        refuse_reserved(variables, self._vocabulary.tokenizer)
        if self._settings.unknown_keys != "warn":
            refuse_unused(variables, self._source, self._opens_reasoning)
        return [name for name in variables if name not in variable_names(self._source)]

    def check_messages(self, messages: Sequence[Message], variables: Variables, ending: Ending) -> None:
        """Raises RequestError for an unknown role, and for a message that the template would leave out."""
        for message in messages:
            role = message["role"]
            if role not in self._roles:
                raise RequestError(
                    f"role: {quote(role)} is not known. Send system, user, assistant, or a role that the "
                    f"model's chat template names.{suggest(role, _ROLES)}"
                )
        if not self._source:
            return
        messages, variables = self._adapt_chat(messages, variables)
        outline = tuple(
            (message["role"], len(message.get("tool_calls", ())), bool(message["content"].strip()))
            for message in messages
        )
        place = self._first_left_out(outline, "tools" in variables, ending)
        if place is not None:
            message = messages[place]
            raise RequestError(
                f"The model's chat template leaves out a message from {quote(message['role'])}: "
                f"{quote(message['content'])}. Put its text in a user's message, or in the first message."
            )

    def encode(
        self, messages: Sequence[Message], ending: Ending, variables: Variables
    ) -> tuple[list[int], str]:
        """Returns a chat's tokens, and the marked text that they stand for. Raises RequestError."""
        if self._settings.allow_control_tokens:
            text = escape(self._write(*self._adapt_chat(messages, variables), ending), self._settings)
            [tokens] = self._vocabulary.encode([text])
        else:
            text = escape(self._write_marked(messages, variables, ending), self._settings)
            tokens = self.controls.encode(text)
        if self._source:  # a chat template writes its own special tokens
            return tokens, text
        before, after = self._vocabulary.surround(tokens)
        return before + tokens + after, text

    def _write_marked(self, messages: Sequence[Message], variables: Variables, ending: Ending) -> str:
        """Writes the chat so that every unbroken control token in it is the template's own."""
        controls = self.controls
        marked_chat = self._adapt_chat(
            [controls.mark_message(message) for message in messages], controls.mark_variables(variables)
        )
        if not self._source:
            return self._write(*marked_chat, ending)
        plain_chat = self._adapt_chat(messages, variables)
        plain = self._write(*plain_chat, ending)
        marked = self._write(*marked_chat, ending).replace(ESCAPED_MARK, MARK)
        # Marks hide the text from the template, which may act on it: many remove an old answer's reasoning.
        if controls.find(plain) == controls.find(marked):
            return plain
        if unmark(marked) == plain:
            return marked
        # Either the text cues a control token, as "/no_think" may, or it spells one. A tagged source tells
        # which. That leaves the tokens which the template puts together, from a role or from `eos_token`.
        source = self._vocabulary.tokenizer.get_chat_template(tools=plain_chat[1].get("tools"))
        source = controls.tag_source(source)
        tagged = self._apply_chat_template(*plain_chat, ending, source)
        composed = controls.find(self._apply_chat_template(*marked_chat, ending, source))
        spared = set(composed)
        if [token for token in controls.find(tagged) if token in spared] == composed:
            return controls.mark_untagged(tagged, spared)
        return marked

    def _adapt_chat(
        self, messages: Sequence[Message], variables: Variables
    ) -> tuple[Sequence[Message], Variables]:
        """Returns the messages and variables with names, tools and calls in a form this template writes."""
        named_roles = {message["role"] for message in messages if "name" in message} - {"tool"}
        if named_roles:
            unnamed_roles = [role for role in named_roles if not self._writes_name(role)]
            messages = rewrite.with_names_in_text(messages, unnamed_roles)
        tools = variables.get("tools", ())
        if not tools and not any("tool_calls" in message for message in messages):
            return messages, variables
        messages = rewrite.with_results_in_order(messages)
        # Of several templates, the one that knows calls is chosen only beside tools.
        has_several = isinstance(self._vocabulary.tokenizer.chat_template, dict)
        if not self._call_format or (has_several and not tools):
            without_tools = {name: value for name, value in variables.items() if name != "tools"}
            return rewrite.as_plain_chat(messages, tools), without_tools
        if self._drops_text_beside_calls:
            messages = rewrite.with_text_before_calls(messages)
        if "mistral" in self._call_format:
            messages = [rewrite.with_short_ids(message) for message in messages]
        return messages, variables

    @functools.cached_property
    def _call_format(self) -> str | None:
        """Returns the name of the template's format for tool calls, or None if it has no known one."""
        return probes.call_format(self._write)

    @functools.cached_property
    def _drops_text_beside_calls(self) -> bool:
        """Returns whether the template leaves out the text of a message that also has tool calls."""
        return probes.drops_text_beside_calls(self._write)

    @functools.cached_property
    def _opens_reasoning(self) -> bool:
        """Returns whether the template itself begins a reply's reasoning."""
        return probes.opens_reasoning(self._write, self._reasoning[0])

    def _write(self, messages: Sequence[Message], variables: Variables, ending: Ending) -> str:
        """Writes a chat as text: by the chat template, inside `prompt_template`, or else plainly."""
        if self._source:
            return self._apply_chat_template(messages, variables, ending)
        template = self._settings.prompt_template
        if not template:
            return _plain_chat(messages, ending)
        if ending == "reply":
            return template.replace("{prompt}", _plain_chat(messages, ending))
        if ending == "continued" and messages[-1]["role"] == "assistant":
            return self._write(messages[:-1], variables, "reply") + str(messages[-1]["content"])
        raise RequestError(
            "The setting prompt_template always opens the reply, so add_generation_prompt cannot be "
            "false, and continue_final_message needs the assistant's message last."
        )

    def _apply_chat_template(
        self, messages: Sequence[Message], variables: Variables, ending: Ending, source: str | None = None
    ) -> str:
        """Has transformers render the model's template, or `source`. Raises RequestError if it refuses."""
        try:
            text: str = self._vocabulary.tokenizer.apply_chat_template(
                [dict(message) for message in messages],
                chat_template=source,
                tokenize=False,
                add_generation_prompt=ending == "reply",
                continue_final_message=ending == "continued",
                **variables,
            )
        except Exception as error:  # a template refuses a chat by raising, or by failing on it
            reason = str(error).encode(errors="ignore").decode()[:300]  # without any marks
            raise RequestError(f"The model's chat template refuses these messages: {reason}") from None
        return text


def escape(text: str, settings: Settings) -> str:
    """Writes line ends and tabs as backslash escapes, if the setting escape_whitespace is on."""
    if not settings.escape_whitespace:
        return text
    return text.translate(str.maketrans(ESCAPES))


def _reasoning_markers(source: str) -> tuple[str, str]:
    """Returns the markers that open and close reasoning in this template, or two empty strings."""
    for begin, end in _REASONING:
        if begin in source or end in source:
            return begin, end
    return "", ""


def _named_roles(source: str) -> list[str]:
    """Returns the roles that a template names: the quoted words of its statements about roles."""
    statements = [statement for statement in _STATEMENT.findall(source) if "role" in statement]
    return _QUOTED_WORD.findall(_KEY.sub("", "".join(statements)))


def _is_lone_question(messages: Sequence[Message]) -> bool:
    """Returns whether the chat is a single message from the user."""
    return len(messages) == 1 and messages[0]["role"] == "user"


def _plain_chat(messages: Sequence[Message], ending: Ending) -> str:
    """Writes a chat as "Role: text" lines, for a model with no template. A lone question is its text."""
    if _is_lone_question(messages):
        return str(messages[0]["content"])
    lines = [f"{message['role'].capitalize()}: {message['content']}" for message in messages]
    if ending == "reply":
        lines.append("Assistant:")
    elif ending == "closed":
        lines.append("")
    return "\n".join(lines)
