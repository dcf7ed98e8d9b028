"""One target for each reader: how to call it, valid inputs to start from, and the words of its format."""

import atexit
import contextlib
import functools
import json
import os
import random
import shutil
import tarfile
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple
from unittest import mock

import pytest

import sagegen
from fuzz import changes, typed_tables
from sagegen import disk
from sagegen.errors import SagegenError
from sagegen.parameters import PARAMETER_NAMES
from sagegen.protocol import decode, dumps, media, read_text
from sagegen.protocol.shapes import parse
from sagegen.server.adapter_routes import read_registration
from sagegen.settings import PRESETS, Settings, load_settings, read_assignments
from sagegen.settings.parse import KEYS
from sagegen.sources import Source, unpack
from sagegen.text.replies import ReplyParser
from sagegen.text.tool_calls import FORMATS, MARKERS
from sagegen.types import ModelInfo, ReplyFormat
from sagegen_deploy.aws.client.answers import read_events
from sagegen_deploy.bundle.pins import Pins
from sagegen_deploy.bundle.requirements import listing, misfit, needs, stock_image
from sagegen_deploy.bundle.scripts import Scripts
from sagegen_deploy.tables.rows import Input
from support.bodies import LINES, RECORDS, SEMICOLONS, TABLE, TEXT
from support.tools import TOOLS

CHARSETS = ("utf-8", "utf-16", "utf-16-be", "utf-32", "utf-7", "gbk", "cp1252", "cp1250", "iso2022_jp")
PARAMETERS = sorted(PARAMETER_NAMES)
MODEL = ModelInfo("tiny", "llama", False, "tuned", "cpu", "float32", 1, 100, 200, 8, 1000, adapters=("sql",))
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
]


class Target(NamedTuple):
    read: Callable  # of the input and a scratch folder
    seeds: Sequence[bytes]
    words: Sequence[str] = ()
    change: Callable = changes.text
    prepare: Callable = lambda: None  # slow work, done before any input is timed
    short_run: int = 200  # inputs in the test suite


def pick(data, *choices):
    """A choice that the input alone decides, so that a saved input repeats its fault."""
    return choices[zlib.crc32(data + repr(choices).encode()) % len(choices)]


@contextlib.contextmanager
def environment(variables):
    with pytest.MonkeyPatch.context() as patch:
        for name, text in variables.items():
            patch.setenv(name, text)
        yield


def encoded(*texts):
    return [text.encode() for text in texts]


def read_file(path, data, **flags):
    path.write_bytes(data)
    with Input(path, carries=True, **flags).checked() as table:
        assert sum(1 for _ in table.rows()) == table.count


def tables(data, scratch):
    header = pick(data, None, None, "present", "absent", "2")
    quoting = pick(data, None, "present", "absent")
    path = scratch / pick(data, "a.csv", "a.tsv", "a.txt")
    for template in (None, "Say {inputs}"):
        with contextlib.suppress(SagegenError):
            read_file(path, data, template=template, header=header, quoting=quoting)
    with environment({"SAGEMAKER_BATCH": pick(data, "true", "", "")}):
        dumps(decode(data, pick(data, media.CSV, media.TSV))).encode()


def workbooks(data, scratch):
    packed = typed_tables.pack_workbook(data)
    if pick(data, True, False, False, False):
        packed = changes.damage(random.Random(data), packed, ())
    read_file(scratch / "a.xlsx", packed, column=pick(data, None, "inputs"))


def parquet_files(data, scratch):
    read_file(scratch / "a.parquet", data, column=pick(data, None, "inputs"))


def replies(data, scratch):
    format = ReplyFormat(pick(data, *FORMATS), ("<think>", "</think>"))
    ReplyParser(format, {"time": TOOLS[0]["function"]["parameters"]}).add(data.decode(errors="replace"), True)


def json_text(data, scratch):
    with contextlib.suppress(SagegenError):
        read_file(scratch / pick(data, "a.json", "a"), data, column=pick(data, None, "inputs"))
    dumps(decode(data, pick(data, media.JSON, media.JSON_LINES))).encode()


def charsets(data, scratch):
    read_text(data, pick(data, *[None] * 8, *CHARSETS))


def headers(data, scratch):
    with contextlib.suppress(SagegenError):
        media.response_type(data.decode("latin-1"))
    decode(b'"Hello"\n', data.decode("latin-1"))


def shapes(data, scratch):
    settings = pick(data, Settings(), Settings(unknown_keys="warn", default_prompt="Hi"))
    parse(json.loads(data), settings, MODEL)


@functools.cache
def tiny_model():
    from support import tiny

    folder = tiny.save(disk.process_scratch() / "llama", "llama")
    model = sagegen.load(folder, parameters={"max_new_tokens": 2})
    atexit.register(model.close)
    model.generate("Hi")  # compiles the kernels
    return model


def requests(data, scratch):
    """Runs a body on a model, in a list whose other record must be answered whatever the body holds."""
    try:
        line, other = tiny_model().answer([json.loads(data), {"inputs": "Hi"}])
    except SagegenError as error:
        assert error.status < 500
        raise
    assert line.get("error_type") != "generation" and "generated_text" in other
    dumps(line).encode()


def settings_file(data, scratch):
    (scratch / "sagegen.toml").write_bytes(data)
    load_settings(scratch, {})


def variables(data, scratch):
    lines = os.fsdecode(data.replace(b"\0", b"")).split("\n")
    with contextlib.suppress(SagegenError):
        load_settings(None, read_assignments(lines))
    pairs = (line.partition("=") for line in lines)
    with environment({f"SAGEGEN_{key.replace('.', '_')}": text for key, _, text in pairs}):
        load_settings(None, {})


def requirements_file(data, scratch):
    (scratch / "config.json").write_text("{}")
    (scratch / "requirements.txt").write_bytes(data)
    source = mock.Mock(Source, weights=scratch, settings=Settings(), problem=None)
    pins = Pins.read(scratch / "requirements.txt")
    listing(pins, needs(source, pins, Scripts(own_model=pick(data, True, False)), server=True)).encode()
    misfit(pins, stock_image(pins))


def events(data, scratch):
    size = pick(data, 7, 64, 1 << 16)
    list(read_events((data[at : at + size] for at in range(0, len(data), size)), "demo"))


def archives(data, scratch):
    path = scratch / ("a.zip" if b"PK" in data[:2] + data[-22:] else "a.tar.gz")
    path.write_bytes(data)
    try:
        with environment({"XDG_CACHE_HOME": str(scratch / "cache")}):
            unpack.unpack(path)
    finally:
        for home in [home for home in unpack._held if home.is_relative_to(scratch.resolve())]:
            unpack._held.pop(home).close()
        shutil.rmtree(scratch / "cache")


BODIES = [
    {"inputs": "Hi", "id": 1, "parameters": {"max_new_tokens": 3, "stop": ["a"], "bad_words_ids": [[1, 2]]}},
    {"inputs": ["a", "b"], "stream": True, "parameters": {"grammar": {"type": "regex", "value": "a+"}}},
    {"inputs": CHAT, "options": {"use_cache": False}},
    {"ask": "Hi", "temperature": 0.5, "model": "sql", "logit_bias": {"5": 1}},
    {"prompt": [[1, 2]], "echo": True, "max_tokens": 0},
    {
        "messages": [
            {"role": "assistant", "tool_calls": [{"function": {"name": "time", "arguments": "{}"}}]}
        ],
        "tools": TOOLS,
        "tool_choice": TOOLS[1],
        "chat_template_kwargs": {"enable_thinking": False},
    },
    {"prompt": ["a"], "echo": True, "logprobs": 2, "n": 2},
    {"messages": CHAT, "stream": True, "stream_options": {"include_usage": True}, "logprobs": True},
    {
        "messages": CHAT,
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}},
    },
]
BODY_WORDS = """
    inputs ask prompt messages parameters id model stream stream_options include_usage options role content
    name type text value schema json regex json_object logprobs top_logprobs echo suffix user assistant
    tool_choice tools tool_calls tool_call_id function arguments required reasoning_content
"""
TOML = """format = 1
preset = "instruct"
cache_memory = "2.5 GB"
request_timeout = 1.5
[parameters]
stop = ["a"]
grammar = {type = "json", value = {type = "object", default = 1}}
[parameters.sampling]
top_k = 5
[adapters]
sql = "a/b"
[config]
attn_config.alibi = true
"""
SETTING_WORDS = [
    *KEYS,
    *KEYS,
    *PARAMETERS,
    "sampling",
    "format",
    "1979-05-27",
    "[[a]]",
    "{}",
    "[]",
    "0x",
    "GiB",
]
MEMBERS = [("a", tarfile.REGTYPE, "text"), ("d/é", tarfile.REGTYPE, "more"), ("b", tarfile.SYMTYPE, "a")]

TARGETS = {
    "tables": Target(
        tables,
        encoded(
            TABLE,
            f"sep=;\nTitle;\n;\n{SEMICOLONS}",
            SEMICOLONS.replace(";", "\t"),
            f"```csv\n{TABLE}```\n",
            'prompt\nOne\n"Two, three"\n',
            "One\nTwo words\n",
            "| id | inputs |\n|---|---|\n| 1 | One |\n",
            'inputs,,id,ID,formula_guard\n\'=1,a,b,c,"[""inputs""]"\n',
            ",ask,top_k,temperature\n0,a,5,0.7\n",
        ),
        ["inputs", "prompt", "ask", "id", "text", "```", "sep=", "max_new_tokens"],
    ),
    "workbooks": Target(workbooks, [typed_tables.WORKBOOK], typed_tables.WORKBOOK_WORDS),
    "parquet": Target(parquet_files, typed_tables.parquet_files(), change=changes.damage),
    "replies": Target(
        replies,
        encoded(
            *(one.around[0] + one.write("time", '{"a": [1]}') + one.around[1] for one in FORMATS.values()),
            "<think>a</think><tool_call><function=time><parameter=days>1</parameter></function></tool_call>",
        ),
        [*MARKERS, "NaN", "1e999"],
    ),
    "json": Target(
        json_text,
        encoded(
            TEXT, LINES, json.dumps(BODIES), json.dumps(RECORDS, indent=1), json.dumps(CHAT[1], indent=1) * 2
        ),
        ["NaN", "-Infinity", '"inputs"', '{"a":', "[]", "1.5e3", "\\n"],
    ),
    "charsets": Target(
        charsets,
        [
            text.encode(charset, "ignore")
            for text in ("Où êtes-vous ?\r\nété\n", "Był już późny wieczór", "请写一篇文章。\r")
            for charset in ("utf-8-sig", *CHARSETS)
        ],
        ["\x1b$B", "+2AA-", "PK\x03\x04"],
    ),
    "adapter registration": Target(
        lambda data, scratch: read_registration(pick(data, {}, {"name": "sql", "pin": "true"}), data),
        encoded('{"name": "sql", "src": "/opt/ml/sql", "preload": true, "pin": "false"}', '{"src": "a"}'),
        ["name", "src", "preload", "pin"],
    ),
    "headers": Target(
        headers,
        encoded(
            'text/csv; charset="gbk"; header=absent; quoting=present; skip=a',
            "application/json;charset=utf-8",
            "application/jsonlines;q=0.5, */*;q=0.1, text/event-stream",
            "application/vnd.api+json; a*0*=b''c",
        ),
        [
            "charset",
            "utf-16",
            "utf_7",
            "idna",
            "hex",
            "rot13",
            "mbcs",
            "charmap",
            "aliases",
            "q",
            "=?utf-8?b?",
        ],
    ),
    "shapes": Target(
        shapes, encoded(*map(json.dumps, BODIES)), BODY_WORDS.split() * 2 + PARAMETERS, changes.tree
    ),
    "surrogates": Target(
        shapes, encoded(*map(json.dumps, BODIES)), BODY_WORDS.split() + PARAMETERS * 2, changes.surrogate
    ),
    "requests": Target(
        requests,
        encoded(
            '{"inputs": "Hi", "num_beams": 2, "eos_token_id": [1, 2]}', '{"prompt": "Hi", "logprobs": 2}'
        ),
        [
            name for name in PARAMETERS if not name.endswith(("_tokens", "_length"))
        ],  # a long answer is no hang
        changes.request,
        prepare=tiny_model,
        short_run=20,
    ),
    "settings": Target(
        settings_file, [TOML.encode(), *(path.read_bytes() for path in PRESETS.values())], SETTING_WORDS
    ),
    "variables": Target(
        variables,
        encoded(
            "quantize=int8\ncache_memory=2.5 GB",
            "parameters.sampling.top_k=5\nparameters.eos_token_id=[1, 2]",
            'parameters={"stop": ["a"], "sampling": {"top_p": 0.5}}',
            "config.a.b={c = 1}\nadapters.sql=a",
            'parameters.grammar={type = "json", value = {a = 1}}',
            'prompt_template="Q: {prompt}\\n"',
        ),
        SETTING_WORDS,
    ),
    "requirements": Target(
        requirements_file,
        [
            *encoded('torch==2.6.0 # why\npeft[a]>=0.1,<1; python_version > "3" and (os_name == "a")\n'),
            *encoded(
                "-r more.txt\n./here\ntransformers~=4.40 \\\n  --hash=sha256:00\nnumpy @ file:///a.whl\n"
            ),
            "transformers===4.*\r\n".encode("utf-16"),
        ],
        ["torch", "transformers", "==", "!=", "~=", "===", ".*", "(", ")", "+local", "1!", "rc1", "extra"],
    ),
    "events": Target(
        events,
        encoded(
            ': ping\n\nevent: token\r\ndata: {"token": {"text": "ü"}}\r\n\r\ndata: [DONE]\n\n',
            'data:{"error": "Full.", "error_type": "overloaded"}\n\n',
            'data: {"error": {"message": ["a"]}}\n',
        ),
        ["data:", "event:", "error", "message", "[DONE]"],
    ),
    "archives": Target(
        archives,
        [changes.pack(kind, MEMBERS) for kind in ("", "gz", "bz2", "xz", "zip")],
        [
            "a",
            "a",
            "b",
            "a/b",
            "d/",
            "./a",
            "",
            ".",
            "..",
            "../x",
            "a\\b",
            "é",
            "é\0",
            "x" * 300,
            "d/" * 1500 + "a",
        ],
        changes.archive,
    ),
}
