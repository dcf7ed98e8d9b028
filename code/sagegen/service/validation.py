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
from sagegen.service.adapters import Served, Table, find_adapter
from sagegen.service.generation_options import hints_at_sampling, merge, to_options, to_sampling
from sagegen.service.lengths import DEFAULT_NEW_TOKENS, Lengths, find_room, settle_lengths
from sagegen.service.profiles import Profile
from sagegen.settings.task import pipeline_of
from sagegen.sources import Source
from sagegen.text.detokenizer import Detokenizer
from sagegen.text.grammar import Constraint, Grammars
from sagegen.text.languages import Languages
from sagegen.text.prompts import Overflow, Prompt
from sagegen.text.tool_calls import FORMATS, call_grammar
from sagegen.text.vocabulary import Vocabulary
from sagegen.types import Event, Failure, ReplyFormat, Task

Emit = Callable[[Event], None]
Check = Callable[[], None]  # raises once nobody waits for the answer


class Validator:
    def __init__(self, model: LoadedModel, vocabulary: Vocabulary, source: Source) -> None:
        self._model = model
        self._vocabulary = vocabulary
        self._settings = source.settings
        self._grammars = Grammars(vocabulary, model.runner.vocabulary)
        self._languages = Languages(vocabulary, model.defaults.task)
        self._seq2seq = model.defaults.decoder_start is not None
        own = source.chosen.get("parameters", {})  # without the preset's
        self._user_set_length = bool(own.get("max_new_tokens") or own.get("max_length"))

    def adapter_of(self, task: Task) -> str | None:
        """The name of the adapter that is to answer, if any."""
        if task.parameters.adapter_id is None:
            return self._settings.parameters.adapter_id
        return task.parameters.adapter_id

    def parameters(self, tasks: Iterable[Task], adapters: Table) -> list[Parameters]:
        """Each task's, merged. The tasks of one body share theirs, and go on sharing."""
        merged = []
        for _, group in groupby(tasks, lambda task: id(task.parameters)):
            body = list(group)
            # A name that is no adapter's is refused later, with the body's other faults.
            adapter = adapters.get(self.adapter_of(body[0]), adapters[None])
            merged += [merge(body[0], self._settings, adapter.profile.parameters)] * len(body)
        return merged

    def requests(
        self, tasks: Iterable[Task], merged: list[Parameters], adapters: Table, emit: Emit, check: Check
    ) -> Iterator[Request | Failure]:
        """The engine's request for each task. A body's first fault fails the rest of it."""
        for number, (task, parameters) in enumerate(zip(tasks, merged, strict=True)):
            if number == 0 or parameters is not merged[number - 1]:
                body_options: dict[tuple[int, ...], GenerationOptions] = {}  # by the ends of turn in them
                fault = None
            if not fault:
                try:
                    check()
                    adapter = find_adapter(parameters.adapter_id, adapters)
                    limits = self._input_limit(task.parameters, parameters)
                    as_text = bool(parameters.split_special_tokens)
                    prompt = self.prompt(task, adapter.profile, *limits, check=check, as_text=as_text)
                    ends = self._ends_of_turn(task, prompt, adapter.profile)
                    if ends not in body_options:
                        body_options[ends] = self._body_options(parameters, ends)
                    yield self._request(number, task, prompt, parameters, body_options[ends], adapter, emit)
                except SagegenError as error:
                    fault = error.with_traceback(None)
            if fault:
                yield Failure(number, fault)

    def prompt(
        self, task: Task, profile: Profile, limit: int, overflow: Overflow, cut_to: int, **options: Any
    ) -> Prompt:
        """The tokens that the model gets for a task."""
        unused = profile.prompts.template.unused(task.template_variables) if task.template_variables else []
        variables = {key: value for key, value in task.template_variables.items() if key not in unused}
        variables |= {"tools": task.tools.definitions} if task.tools else {}
        prompt = profile.prompts.encode(
            task.prompt, limit, overflow, cut_to, task.ending, variables=variables, **options
        )
        warnings = [f"chat_template_kwargs: the template does not use {quote(unused)}."] if unused else []
        return replace(prompt, warnings=(*prompt.warnings, *warnings))

    def _ends_of_turn(self, task: Task, prompt: Prompt, profile: Profile) -> tuple[int, ...]:
        """The tokens that end a chat beside the model's own. A user's `eos_token_id` is the whole list."""
        if task.parameters.eos_token_id is not None or self._settings.parameters.eos_token_id is not None:
            return ()
        return profile.prompts.end_of_turn if prompt.is_templated_chat else ()

    def _body_options(self, merged: Parameters, ends_of_turn: tuple[int, ...]) -> GenerationOptions:
        width = self._model.runner.vocabulary
        ends = merged.eos_token_id or []
        if missing := [token for token in ends_of_turn if token not in ends and token < width]:
            merged = merged.model_copy(update={"eos_token_id": ends + missing})
        return to_options(merged, self._vocabulary, self._grammars, width)

    def _request(
        self,
        number: int,
        task: Task,
        prompt: Prompt,
        merged: Parameters,
        shared: GenerationOptions,
        adapter: Served,
        emit: Emit,
    ) -> Request:
        forced, warnings = self._languages.apply(prompt.tokens, task.parameters, merged)
        if not (task.implies_sampling or merged.do_sample) and hints_at_sampling(task.parameters):
            warnings += ("Under a task, temperature and filters such as top_p need do_sample: true.",)
        highest = max(prompt.tokens)
        if highest >= self._model.runner.vocabulary:
            token = self._vocabulary.tokenizer.convert_ids_to_tokens(highest) if prompt.text else highest
            raise RequestError(f"The prompt holds {quote(token)}, a token that the model lacks. Remove it.")

        format, grammar = self._reply_rules(task, prompt, adapter.profile, shared)
        has_an_end = bool(shared.end_tokens) and (prompt.is_templated_chat or grammar is not None)
        lengths = self._lengths(task, prompt, merged, runs_to_end=has_an_end)
        options = replace(
            shared,
            min_new_tokens=lengths.least,
            max_new_tokens=lengths.most,
            unchosen_length=lengths.unchosen,
            sampling=to_sampling(merged) if merged.do_sample else None,
            forced_first_token=forced,
            grammar=grammar,
        )
        text = self._detokenizer(prompt, adapter.profile, merged, options, format)
        request = Request(
            number,
            prompt.tokens,
            options,
            text,
            emit,
            adapter.profile.decoder_start,
            adapter.number,
            adapter.serial,
            task.cache_salt.encode(),
            warnings=prompt.warnings + warnings,
            format=format,
        )
        if merged.decoder_input_details:
            self._ask_for_scores(request)
        return request

    def _lengths(self, task: Task, prompt: Prompt, merged: Parameters, *, runs_to_end: bool) -> Lengths:
        capacity = self._model.runner.capacity

        def fits_cache(new_tokens: int) -> bool:
            needed = blocks_needed(capacity, len(prompt.tokens), new_tokens, width_of(merged), self._seq2seq)
            return needed <= capacity.blocks

        before = 1 if self._seq2seq else len(prompt.tokens)
        room = find_room(before, self._model.window.decoder, fits_cache)
        return settle_lengths(
            task.parameters, merged, room, set_by_user=self._user_set_length, runs_to_end=runs_to_end
        )

    def _detokenizer(
        self,
        prompt: Prompt,
        profile: Profile,
        merged: Parameters,
        options: GenerationOptions,
        format: ReplyFormat,
    ) -> Detokenizer:
        """How the answer's tokens become its text."""
        markers = profile.prompts.template.markers
        ends_of_turn = profile.prompts.end_of_turn if prompt.is_templated_chat else ()
        return Detokenizer(
            self._vocabulary,
            [] if self._seq2seq else prompt.tokens,
            options.stops,
            self._settings.escape_whitespace,
            options.clean_up,
            show_special=merged.skip_special_tokens is False,
            markers={token for text, token in markers.items() if format.calls or text in format.reasoning},
            hidden=[token for token in ends_of_turn if token not in self._vocabulary.special],
        )

    def _ask_for_scores(self, request: Request) -> None:
        """Has the engine score the request's prompt."""
        if self._seq2seq:
            raise RequestError("A seq2seq model has no log-probabilities for its prompt; ask for none.")
        unescape = self._settings.escape_whitespace
        text = Detokenizer(self._vocabulary, [], (), unescape, clean_up=False, show_special=True)
        request.prompt_pieces = text.pieces_of(request.prompt)
        OutputProcessor(self._vocabulary).add_to_prefill(request)  # nothing predicts the first token

    def _reply_rules(
        self, task: Task, prompt: Prompt, profile: Profile, shared: GenerationOptions
    ) -> tuple[ReplyFormat, Constraint | None]:
        """How the reply will be split, and the grammar that holds it."""
        tools = task.tools
        template = profile.prompts.template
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
        if overflow == "refuse" or self._seq2seq:
            return limit, overflow, limit
        # A cut leaves room for the answer. But a default length shrinks before a prompt that fits is cut.
        answer = min(merged.max_new_tokens or DEFAULT_NEW_TOKENS, window.decoder // 2)
        roomy = min(limit, window.decoder - answer)
        if asked.max_new_tokens:
            return roomy, overflow, roomy
        return limit, overflow, limit if limit == merged.truncate else roomy


def width_of(merged: Parameters) -> int:
    return max(merged.num_beams or 1, merged.num_return_sequences or 1)
