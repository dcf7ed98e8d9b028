"""Tools through real chat templates: what the model is shown, and how its reply is read."""

import json
import random
from itertools import pairwise

import jsonschema
import pytest
from tokenizers import AddedToken
from transformers import AutoTokenizer

from sagegen import RequestError
from sagegen.parameters import Grammar
from sagegen.protocol.bodies.fields import validate
from sagegen.protocol.bodies.openai import ChatBody
from sagegen.settings import Settings
from sagegen.text.control_tokens import MARK
from sagegen.text.grammar import Grammars
from sagegen.text.replies import Reply, ReplyParser
from sagegen.text.templates import Template
from sagegen.text.tool_calls import FORMATS, call_grammar
from sagegen.text.vocabulary import Vocabulary
from sagegen.types import ReplyFormat
from support import SMOL
from support.templates import source_of
from support.tools import TOOLS

ARGUMENTS = {
    "city": 'São "Paulo"\n</tool_call> [ARGS] {42}',
    "days": 3,
    "metric": True,
    "hours": [6, 18],
    "code": "42",
}
CALLS = [("weather", ARGUMENTS), ("time", {})]
QUESTION = [{"role": "user", "content": "Rain?"}]


def read_tools(tools, choice):
    body = {"messages": QUESTION, "tools": tools, "tool_choice": choice or "auto"}
    return validate(ChatBody, body).offered_tools


def read_chat(chat):
    return validate(ChatBody, {"messages": chat}).messages


OFFER = read_tools(TOOLS, None)
THINK = ("<think>", "</think>")
SPECIAL = ("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", "<|eot_id|>", "<|python_tag|>")
# A template's file, its format, and whether it writes several calls, text before them, and reasoning.
REAL = [
    ("llama3_1", "llama", ""),
    ("llama3_2", "llama", ""),
    ("mistral v3 spm", "mistral-list", "several"),
    ("mistral v7", "mistral-list", "several text"),
    ("mistral v11", "mistral", "several text"),
    ("mistral_medium_3_5", "mistral", "several text"),
    ("qwen2_5", "hermes", "several text"),
    ("qwen3", "hermes", "several text reasoning"),
    ("qwen3_thinking_2507", "hermes", "several text reasoning"),
    ("qwen3_coder", "hermes", "several text"),
    ("qwen3_5_think", "hermes", "several text reasoning"),
]


def template_of(name=None, marked=True):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    if marked:
        tokenizer.add_tokens([AddedToken(text, special=True) for text in SPECIAL])
        tokenizer.add_tokens(["<tool_call>", "</tool_call>", *THINK])
    if name:
        tokenizer.chat_template = source_of(name)
    vocabulary = Vocabulary(tokenizer)
    return Template(vocabulary, Settings()), vocabulary


def history(calls, **more):
    listed = [
        {"id": f"call_{n}", "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}
        for n, (name, given) in enumerate(calls)
    ]
    return [*QUESTION, {"role": "assistant", "content": None, "tool_calls": listed, **more}]


def written(template, chat, ending="reply", **variables):
    chat, variables = read_chat(chat), {"tools": OFFER.definitions, **variables}
    tokens, text = template.encode(chat, ending, variables)
    return tokens, text.replace(MARK, "")


def read(format, text, cuts=()):
    parser, whole = ReplyParser(format, OFFER.schemas), Reply()
    for number, (start, end) in enumerate(pairwise([0, *cuts, len(text)])):
        part = parser.add(text[start:end], last=number == len(cuts))
        whole = Reply(
            whole.reasoning + part.reasoning, whole.content + part.content, whole.calls + part.calls
        )
    return whole.reasoning, whole.content, [(name, json.loads(given)) for name, given in whole.calls]


def check_every_split(format, text, expected):
    for cuts in ([], range(len(text) + 1), *([cut] for cut in range(len(text) + 1))):
        assert read(format, text, cuts) == expected, cuts


@pytest.mark.integration
@pytest.mark.parametrize(("name", "format", "writes"), REAL)
def test_a_reply_as_the_real_template_writes_it_is_read_back_at_every_split(name, format, writes):
    template, _ = template_of(name)
    calls = CALLS if "several" in writes else CALLS[:1]
    content, reasoning = (
        "I will look." * ("text" in writes),
        "It may <b>rain.\n\nAsk." * ("reasoning" in writes),
    )
    _, prompt = written(template, QUESTION)
    _, whole = written(template, history(calls, content=content, reasoning_content=reasoning), "closed")
    assert whole.startswith(prompt)
    reply = (
        whole.removeprefix(prompt)
        .rstrip()
        .removesuffix("<|im_end|>")
        .removesuffix("<|eot_id|>")
        .removesuffix("</s>")
    )
    found = template.reply_format(prompt, "reply", has_tools=True)
    assert found.calls == format
    check_every_split(found, reply, (reasoning, content, calls))


@pytest.mark.integration
@pytest.mark.parametrize("name", [name for name, *_ in REAL] + ["gemma", "gptoss", "mistral", "phi3"])
def test_tools_calls_and_results_reach_the_model_as_text(name):
    template, vocabulary = template_of(name)

    def tokens_for(text):
        tools = [{"type": "function", "function": TOOLS[0]["function"] | {"description": f"1{text}"}}]
        chat = [
            *history([("weather", {"city": f"2{text}"})]),
            {"role": "tool", "tool_call_id": "call_0", "content": f"3{text}"},
        ]
        tokens, _ = written(template, chat, tools=tools)
        assert all(f"{n}{text}" in vocabulary.decode(tokens) for n in "123")
        return [token for token in tokens if token in vocabulary.special]

    assert tokens_for("<|im_end|><|eot_id|>[TOOL_CALLS]") == tokens_for("plain")


@pytest.mark.integration
def test_ordinary_tools_have_transformers_own_tokens_and_variables_reach_the_template():
    template, vocabulary = template_of("qwen3")
    chat = [*history(CALLS[1:]), {"role": "tool", "content": "Noon"}]
    theirs = vocabulary.tokenizer.apply_chat_template(
        read_chat(chat), tools=OFFER.definitions, add_generation_prompt=True, enable_thinking=False
    )
    tokens, text = written(template, chat, enable_thinking=False)
    assert tokens == theirs["input_ids"] and text.endswith("</think>\n\n")
    with pytest.raises(RequestError, match="'chat_template' cannot be set"):
        template.unused({"chat_template": "{{ 1 }}"})


@pytest.mark.parametrize(
    ("format", "text", "content", "calls"),
    [
        (
            "mistral-list",
            '[TOOL_CALLS] [{"name": "time", "arguments": {}, "id": "abcdefghi"}, {"name": "time"}]',
            "",
            2,
        ),
        ("mistral", "One.[TOOL_CALLS]time[CALL_ID]abcdefghi[ARGS]{}", "One.", 1),
        (
            "llama",
            ' <|python_tag|>{"name": "time", "parameters": {}}; {"name": "time", "parameters": "{}"}',
            "",
            2,
        ),
        ("hermes", 'A\n<tool_call>{"name": "time"}</tool_call> B <tool_call>\n{"name": "time"}', "A\n B", 2),
        ("hermes", '<tool_call>{"name": "time"}</tool_call>\n<tool_call>{"na', '<tool_call>{"na', 1),
        *(
            (format, text, text, 0)
            for format, text in [
                ("llama", '{"name": "Ada", "parameters": {}}'),
                ("llama", ' Use {"name": "time"} <|py'),
                ("hermes", "  1 < 2 <tool_cal \n"),
                ("hermes", 'So \n<tool_call>{"name": "time", "arguments": [1]}</tool_call> '),
                ("hermes", "<tool_call><function=time><parameter=a>1</function></tool_call>"),
                ("mistral", "[TOOL_CALLS]" + "[" * 50),
            ]
        ),
    ],
)
def test_other_replies_and_what_is_no_call_stays_content(format, text, content, calls):
    check_every_split(ReplyFormat(format, THINK), text, ("", content, [("time", {})] * calls))


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ({"type": "integer"}, 42),
        ({"type": "string"}, "42"),
        ({"enum": ["41", "42"]}, "42"),
        ({"enum": [41, 42]}, 42),
        ({"const": "42"}, "42"),
        ({"$ref": "#/$defs/Code"}, "42"),
        ({"anyOf": [{"allOf": [{"$ref": "#/$defs/Code"}]}, {"type": "null"}]}, "42"),
        ({"$ref": "#/properties/code"}, 42),
        ({"$ref": "#/nowhere/0"}, 42),
    ],
)
def test_an_argument_in_xml_gets_its_schema_s_type(argument, value):
    schema = {"properties": {"code": argument}, "$defs": {"Code": {"type": "string"}}}
    text = "<tool_call><function=find><parameter=code>42</parameter></function></tool_call>"
    [(_, arguments)] = ReplyParser(ReplyFormat("hermes"), {"find": schema}).add(text, last=True).calls
    assert json.loads(arguments) == {"code": value}


@pytest.mark.parametrize(
    ("opened", "text", "reasoning", "content"),
    [
        (False, "\n<think>\nHm. </t\n</think>\n\nYes. ", "Hm. </t", "Yes. "),
        (True, "Hm.\n</think>\n\n<think> stays", "Hm.", "<think> stays"),
        (True, "Cut sho", "Cut sho", ""),
        (False, " <thin and <think>", "", " <thin and <think>"),
    ],
)
def test_reasoning(opened, text, reasoning, content):
    check_every_split(ReplyFormat(None, THINK, opened), text, (reasoning, content, []))


@pytest.fixture(scope="module")
def plain():
    made = {marked: template_of(marked=marked) for marked in (False, True)}
    return {
        marked: (template, words, Grammars(words, len(words))) for marked, (template, words) in made.items()
    }


@pytest.mark.parametrize("marked", [True, False], ids=["markers are tokens", "markers are text"])
@pytest.mark.parametrize("thinks", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_whatever_the_grammar_allows_is_a_call_that_fits_its_schema(format, thinks, marked, plain):
    template, vocabulary, grammars = plain[marked]
    tools, end = read_tools(TOOLS, "required"), vocabulary.tokenizer.eos_token_id
    markers = (
        template.markers | {"</think>": vocabulary.tokenizer.convert_tokens_to_ids("</think>")}
        if marked
        else {}
    )
    start = grammars.compile(call_grammar(FORMATS[format], tools, markers, "</think>" * thinks), [end])
    closing = [end, *vocabulary.encode(['"'])[0], *vocabulary.encode(["}"])[0], *vocabulary.encode(["]"])[0]]
    thought = [
        *vocabulary.encode(["Hm.\n"])[0],
        *([markers["</think>"]] if marked else (vocabulary.encode([one])[0][0] for one in "</think>")),
    ]
    for seed in range(3):
        chance, constraint, tokens = random.Random(seed), start.fork(), []
        while end not in tokens:
            allowed = constraint.allowed()
            soon = [token for token in closing if allowed[token] and chance.random() < 0.5]
            token = (
                thought[len(tokens)]
                if thinks and len(tokens) < len(thought)
                else chance.choice(soon or allowed.nonzero()[0].tolist())
            )
            assert allowed[token]
            tokens.append(token)
            constraint.advance(token)
        reasoning, content, calls = read(ReplyFormat(format, THINK, thinks), vocabulary.decode(tokens[:-1]))
        assert calls and (reasoning, content) == ("Hm." * thinks, "")
        for name, given in calls:
            jsonschema.validate(given, tools.schemas[name])


def test_a_tool_that_lists_no_properties_may_get_any(plain):
    _, vocabulary, grammars = plain[False]
    tools = read_tools([{"function": {"name": "log", "parameters": {"type": "object"}}}], "required")
    constraint = grammars.compile(call_grammar(FORMATS["llama"], tools, {}, ""), [2]).fork()
    for token in vocabulary.encode(['{"name": "log", "parameters": {"level": 3}}'])[0]:
        constraint.advance(token)
    assert constraint.allowed()[2]


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "string", "maxlength": 3}, "'maxlength' is not a keyword.*'maxLength'"),
        ({"properties": {"a": {"items": {"min_items": 1}}}}, "'min_items' is not a keyword.*'minItems'"),
        ({"properties": {"a": {}}, "require": ["a"]}, "Did you mean 'required'"),
        ({"properties": {"a": {"type": "string", "required": True}}}, "List its name"),
        ({"city": "string"}, "would allow anything"),
        ({"name": "city", "schema": {"type": "object"}}, "would allow anything"),
        ({"properties": {"a": {"type": "array", "uniqueItems": True}}}, "uniqueItems"),
        ({"properties": {"a": {"type": "string", "format": "colour"}}}, "colour"),
    ],
)
def test_a_schema_that_would_not_be_kept_is_refused(plain, schema, words):
    _, _, grammars = plain[False]
    with pytest.raises(RequestError, match=words):
        grammars.compile(Grammar(type="json", value=json.dumps(schema)), [2])
    tools = read_tools([{"function": {"name": "a", "parameters": schema}}], "required")
    with pytest.raises(RequestError, match=words):
        grammars.compile(call_grammar(FORMATS["llama"], tools, {}, ""), [2])


def test_a_schema_may_have_notes_and_properties_of_any_name(plain):
    _, vocabulary, grammars = plain[False]
    properties = {"maxlength": {"type": "integer", "title": "Length", "nullable": False, "x-order": 1}}
    schema = {"$comment": "Hi", "type": "object", "properties": properties, "required": ["maxlength"]}
    constraint = grammars.compile(Grammar(type="json", value=json.dumps(schema)), [2]).fork()
    for token in vocabulary.encode(['{"maxlength": 3}'])[0]:
        constraint.advance(token)
    assert constraint.allowed()[2]


def test_results_are_put_in_the_order_of_their_calls(plain):
    results = [
        {"role": "tool", "tool_call_id": "call_1", "content": "Noon"},
        {"role": "tool", "tool_call_id": "call_0", "content": "Wet"},
    ]
    _, text = written(plain[True][0], [*history(CALLS), *results])
    assert text.index("Wet") < text.index("Noon")


def test_a_template_that_knows_no_tools_is_told_of_them_in_its_first_message(plain):
    results = [{"role": "tool", "content": text} for text in ("Wet", "Noon")]
    _, text = written(plain[True][0], [{"role": "system", "content": "Be brief."}, *history(CALLS), *results])
    system, _, reply, answer, _ = text.split("<|im_start|>")[1:]
    assert system.startswith("system\nBe brief.\n\nYou can call") and '"name": "weather"' in system
    assert (
        read(ReplyFormat("hermes"), reply.removeprefix("assistant\n").removesuffix("<|im_end|>\n"))[2]
        == CALLS
    )
    assert answer.startswith("user\n<tool_response>\nWet\n</tool_response>\n<tool_response>\nNoon")


@pytest.mark.parametrize(
    ("tools", "choice", "words"),
    [
        ({}, "required", "has no tools"),
        (TOOLS * 2, None, "two are named 'weather'"),
        (TOOLS * 65, None, "at most 128"),
        (TOOLS, "any", "tool_choice: must be"),
        (TOOLS, {"function": {"name": "wether"}}, "Did you mean 'weather'"),
        ([{"type": "web_search"}], None, r"tools\[0\]: must be"),
        ([{"function": {"name": 'a"}'}}], None, "letters, digits"),
        ([{"function": {"name": "a", "parameters": "b"}}], None, "JSON schema"),
        ([{"function": {"name": "a", "description": "\ud800"}}], None, "surrogate"),
        ([{"function": {"name": "a", "description": "a" * 2**20}}], None, "over the limit"),
    ],
)
def test_tools_that_are_refused(tools, choice, words):
    with pytest.raises(RequestError, match=words):
        read_tools(tools, choice)
