"""Checks a task against the loaded model and turns it into the engine's request, before any model work."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

from sagegen.engine.kv_cache_manager import blocks_needed
from sagegen.engine.outputs import OutputProcessor
from sagegen.engine.sequence import GenerationOptions, Request
from sagegen.errors import RequestError, SagegenError, quote
from sagegen.models.loader import LoadedModel
from sagegen.parameters import Parameters
from sagegen.service.adapters import Table, no_such_adapter
from sagegen.service.generation_options import (
    DEFAULT_NEW_TOKENS,
    hints_at_sampling,
    merge,
    new_token_range,
    to_options,
    to_sampling,
)
from sagegen.settings import Settings
from sagegen.settings.task import pipeline_of
from sagegen.text.detokenizer import Detokenizer
from sagegen.text.grammar import Constraint, Grammars
from sagegen.text.languages import languages_for
from sagegen.text.prompts import Overflow, Prompt, Prompts
from sagegen.text.tool_calls import FORMATS, call_grammar
from sagegen.text.vocabulary import Vocabulary
from sagegen.types import Event, Failure, ReplyFormat, Task

Emit = Callable[[Event], None]
Check = Callable[[], None]  # raises once nobody waits for the answer


class Validator:
    def __init__(self, model: LoadedModel, vocabulary: Vocabulary, settings: Settings) -> None:
        self._model, self._vocabulary, self._settings = model, vocabulary, settings
        self._prompts, self._grammars = (
            Prompts(vocabulary, settings, model.defaults.prefix),
            Grammars(vocabulary, model.runner.vocabulary),
        )
        defaults = model.defaults
        self._languages = languages_for(
            vocabulary, settings, defaults.task, defaults.prefix, defaults.task_prefixes
        )
        self._start = model.defaults.decoder_start
        self._defaults = model.defaults.parameters
        if self._defaults.eos_token_id is None and (end := vocabulary.tokenizer.eos_token_id) is not None:
            self._defaults = self._defaults.model_copy(update={"eos_token_id": [end]})

    def parameters(self, tasks: Iterable[Task]) -> list[Parameters]:
        """Each task's, merged. The tasks of one body share theirs, and go on sharing."""
        bodies = (list(body) for _, body in groupby(tasks, lambda task: id(task.parameters)))
        return [
            one for body in bodies for one in [merge(body[0], self._settings, self._defaults)] * len(body)
        ]

    def requests(
        self, tasks: Iterable[Task], merged: list[Parameters], adapters: Table, emit: Emit, check: Check
    ) -> Iterator[Request | Failure]:
        """A body's options are built once. Its first fault fails the rest of it."""
        for number, (task, parameters) in enumerate(zip(tasks, merged, strict=True)):
            if number == 0 or parameters is not merged[number - 1]:
                shared, fault = None, None
            if not fault:
                try:
                    check()
                    width = self._model.runner.vocabulary
                    shared = shared or to_options(parameters, self._vocabulary, self._grammars, width)
                    if (adapter := adapters.get(parameters.adapter_id)) is None:
                        raise RequestError(f"adapter_id: {no_such_adapter(parameters.adapter_id, adapters)}")
                    request = self._request(number, task, parameters, shared, emit, check)
                    request.adapter, request.adapter_serial = adapter.number, adapter.serial
                    yield request
                except SagegenError as error:
                    fault = error.with_traceback(None)
            if fault:
                yield Failure(number, fault)

    def _request(
        self, number: int, task: Task, merged: Parameters, shared: GenerationOptions, emit: Emit, check: Check
    ) -> Request:
        runner, vocabulary, seq2seq = self._model.runner, self._vocabulary, self._start is not None
        limits = self._input_limit(task.parameters, merged)
        prefix = self._languages.prefix(task.prompt, task.parameters, merged)
        prompt = self.prompt(task, *limits, prefix, check=check, as_text=bool(merged.split_special_tokens))
        forced = self._languages.apply(prompt.tokens, task.parameters, merged)
        if prompt.is_templated_chat and not merged.ignore_eos and task.parameters.eos_token_id is None:
            turn = [token for token in self._prompts.end_of_turn if token < runner.vocabulary]
            if not set(turn) <= set(shared.end_tokens):
                ends = tuple(dict.fromkeys((*shared.end_tokens, *turn)))
                held = self._grammars.compile(merged.grammar, ends) if merged.grammar else None
                shared = replace(shared, end_tokens=ends, grammar=held)
        if prompt.stops and not merged.ignore_eos and not merged.grammar:
            shared = replace(shared, stops=(*shared.stops, *prompt.stops))
        warnings: tuple[str, ...] = ()
        if not (task.implies_sampling or merged.do_sample) and hints_at_sampling(task.parameters):
            warnings += ("Under a task, temperature and filters such as top_p need do_sample: true.",)
        if (highest := max(prompt.tokens)) >= runner.vocabulary:
            token = quote(vocabulary.tokenizer.convert_ids_to_tokens(highest) if prompt.text else highest)
            raise RequestError(f"The prompt holds {token}, a token that the model lacks. Remove it.")
        tokens = prompt.tokens if self._start is None else [self._start]

        def fits_cache(new_tokens: int) -> bool:
            needed = blocks_needed(runner.capacity, len(prompt.tokens), new_tokens, width_of(merged), seq2seq)
            return needed <= runner.capacity.blocks

        least, most = new_token_range(
            task.parameters, merged, len(tokens), self._model.window.decoder, fits_cache
        )
        sampling = to_sampling(merged) if merged.do_sample else None
        format, grammar = self._reply_rules(task, prompt, shared)
        options = replace(
            shared, min_new_tokens=least, max_new_tokens=most, sampling=sampling, forced_first_token=forced,
            grammar=grammar,
        )  # fmt: skip
        continued = [] if seq2seq else tokens
        unescape, show_special = self._settings.escape_whitespace, merged.skip_special_tokens is False
        markers = self._prompts.template.markers
        shown = {token for text, token in markers.items() if format.calls or text in format.reasoning}
        text = Detokenizer(
            vocabulary, continued, options.stops, unescape, options.clean_up, show_special, shown
        )
        request = Request(number, prompt.tokens, options, text, emit, self._start)
        request.warnings, request.format = prompt.warnings + warnings, format
        if merged.decoder_input_details:
            if seq2seq:
                raise RequestError("A seq2seq model has no log-probabilities for its prompt; ask for none.")
            request.prompt_text = Detokenizer(vocabulary, [], (), unescape, False, show_special=True)
            OutputProcessor(vocabulary).add_to_prefill(request)  # nothing predicts the first token
        return request

    def prompt(
        self,
        task: Task,
        limit: int,
        overflow: Overflow,
        cut_to: int,
        prefix: str | None = None,
        **options: Any,
    ) -> Prompt:
        prompts = self._prompts if prefix is None else self._prompts.with_prefix(prefix)
        unused = self._prompts.template.unused(task.template_variables) if task.template_variables else []
        variables = {key: value for key, value in task.template_variables.items() if key not in unused}
        variables |= {"tools": task.tools.definitions} if task.tools else {}
        prompt = prompts.encode(
            task.prompt, limit, overflow, cut_to, task.ending, variables=variables, **options
        )
        warnings = [f"chat_template_kwargs: the template does not use {quote(unused)}."] if unused else []
        return replace(prompt, warnings=(*prompt.warnings, *warnings))

    def _reply_rules(
        self, task: Task, prompt: Prompt, shared: GenerationOptions
    ) -> tuple[ReplyFormat, Constraint | None]:
        """How the reply will be split, and the grammar that holds it."""
        tools, template = task.tools, self._prompts.template
        if tools and shared.grammar:
            raise RequestError(
                'response_format allows no tool call. Leave it out, or send tool_choice: "none".'
            )
        if shared.grammar or not task.splits_reply:
            return ReplyFormat(), shared.grammar
        format = template.reply_format(prompt.text, task.ending, has_tools=bool(tools))
        if not (tools and tools.required and format.calls):
            return format, None
        reasoning_end = format.reasoning[1] if format.in_reasoning else ""
        source = call_grammar(FORMATS[format.calls], tools, template.markers, reasoning_end)
        try:
            return format, self._grammars.compile(source, shared.end_tokens)
        except RequestError as error:
            raise RequestError(f"tool_choice: a call cannot be held to the tools' schemas. {error}") from None

    def _input_limit(self, asked: Parameters, merged: Parameters) -> tuple[int, Overflow, int]:
        """The longest prompt, what happens to a longer one, and the length that it is cut to."""
        window, overflow = self._model.window, self._settings.overflow
        if merged.truncate:
            overflow = "keep_end"
        elif merged.truncation is False:
            overflow = "refuse"
        elif merged.truncation and overflow == "refuse":
            overflow = "keep_end" if self._vocabulary.tokenizer.truncation_side == "left" else "keep_start"
        limit = min(window.prompt, merged.truncate or window.prompt)
        if merged.truncation and pipeline_of(self._settings.task) and not self._settings.max_input_tokens:
            limit = min(limit, int(self._vocabulary.tokenizer.model_max_length))  # where the pipelines cut
        if overflow == "refuse" or self._start is not None:
            return limit, overflow, limit
        # A cut leaves room for the answer. But a default length shrinks before a prompt that fits is cut.
        answer = min(merged.max_new_tokens or DEFAULT_NEW_TOKENS, window.decoder // 2)
        roomy = min(limit, window.decoder - answer)
        if asked.max_new_tokens:
            return roomy, overflow, roomy
        return limit, overflow, limit if limit == merged.truncate else roomy


def width_of(merged: Parameters) -> int:
    return max(merged.num_beams or 1, merged.num_return_sequences or 1)
