"""No secret goes into a bundle. Each one here is made up when the tests run."""

import json
import random
import string
from pathlib import Path

import pytest

from sagegen.errors import LoadError
from sagegen_deploy import container
from sagegen_deploy.bundle import plan
from sagegen_deploy.bundle.archive import write_folder
from sagegen_deploy.bundle.entry import Entry
from sagegen_deploy.bundle.secrets import find_secrets
from sagegen_deploy.secret_text import looks_secret
from support import ROOT
from support.checkpoints import listing, model, put

pytestmark = pytest.mark.usefixtures("hub")


def made_up(length, alphabet=string.ascii_letters + string.digits):
    return "".join(random.Random(length).choices(alphabet, k=length))


AWS_ID = "AKIA" + made_up(16, string.ascii_uppercase)
AWS_SECRET = made_up(40)
GITHUB = "ghp_" + made_up(36)
HUB = "hf_" + made_up(34, string.ascii_letters)
PASSWORD = made_up(7, string.ascii_lowercase) + "7"
KEY_BODY = made_up(320)
PRIVATE_KEY = "\n".join(["-----BEGIN RSA " + "PRIVATE KEY-----", KEY_BODY, "-----END RSA PRIVATE KEY-----"])
VALUES = (AWS_ID, AWS_SECRET, GITHUB, HUB, PASSWORD, KEY_BODY)

SECRETS = [
    ("credentials", f"[default]\naws_access_key_id = {AWS_ID}\naws_secret_access_key = {AWS_SECRET}",
     2, "aws"),
    ("keys.txt", f"Access key ID,Secret access key\r\n{AWS_ID},{AWS_SECRET}\r\n", 2, "aws"),
    ("id_rsa.pem", PRIVATE_KEY, 1, "private-key"),
    ("account.json", json.dumps({"private_key": PRIVATE_KEY}), 1, "private-key"),
    ("inference.py", f"import os\nlogin('{HUB}')", 2, "huggingface"),
    ("notes.md", f"Mine ({HUB}).", 1, "huggingface"),
    ("token.txt", f"\r\n\r\n{GITHUB}\r\n".encode("utf-16"), 3, "github-pat"),
    ("node_modules/a/poetry.lock", GITHUB, 1, "github-pat"),
    ("arguments.bin", b"\x80\x00 " + GITHUB.encode(), 1, "github-pat"),
    ("caf\udce9.txt", GITHUB, 1, "github-pat"),
    ("long.txt", "word\n" * 1_000_000 + GITHUB, 1_000_001, "github-pat"),
    ("settings.py", f"DB_PASSWORD = '{PASSWORD}'", 1, "password"),
    ("database.yaml", f"user: app\npassword: {PASSWORD}\n", 2, "password"),
    ("environment", f"export DB_PASSWORD={PASSWORD}", 1, "password"),
    ("a.py", f'os.environ["AWS_SECRET_ACCESS_KEY"] = "{AWS_SECRET}"', 1, ""),
    ("a.py", f'os.environ["DB_PASSWORD"] = "{PASSWORD}"', 1, "password"),
    ("a.py", f'os.getenv("DB_PASSWORD", "{PASSWORD}")', 1, "password"),
    ("a.py", f'password: str | None = "{PASSWORD}"', 1, "password"),
    ("a.py", f'run(first_pass=True, elastic_pass="{PASSWORD}")', 1, "password"),
    ("a.py", f'wandb.login(key="{made_up(40, "0123456789abcdef")}")', 1, ""),
    ("env.production", f"DB_PASSWORD={PASSWORD}\n", 1, "password"),
    ("kaggle.json", json.dumps({"username": "me", "key": made_up(32, "0123456789abcdef")}), 1, ""),
    ("_netrc", f"machine a.internal login me password {PASSWORD}\n", 1, ""),
    ("secrets.toml", f'password = "{PASSWORD}.x"', 1, "password"),
    ("secrets.toml", f'token="{made_up(32)}"', 1, "token"),
    ("store.py", f"connect('postgresql://app:{PASSWORD}@db.internal/app')", 1, "credential-uri"),
    ("requirements.txt", f"# ours\n\n--extra-index-url https://me:{PASSWORD}@127.0.0.1/s", 3, "credential"),
    ("requirements.txt", f"jieba\ngit+https://{made_up(30)}@127.0.0.1/a.git", 2, "credential"),
]  # fmt: skip

HARMLESS = {
    "vocab.json": json.dumps({"password": 28712, "Ġsecret": 3200, "api_key": 123456, "hf_": 7}),
    "vocab.txt": "password\nsecret\n=\n",
    "tokenizer_config.json": json.dumps({"eos_token": "<|im_end|>", "pad_token": "extra_id_99"}),
    "glossary.json": json.dumps({"password": "Passwort"}),
    "hashes.json": json.dumps({"sha256": made_up(64, "0123456789abcdef"), "revision": made_up(40, "0a1b")}),
    "requirements.txt": "--extra-index-url https://aws:${TOKEN}@host/simple\ngit+ssh://git@host/a.git@v1",
    "README.md": "export HF_TOKEN=hf_" + "x" * 34 + "\nUse postgres://user:password@localhost/db",
    "config.yaml": "password: ${DB_PASSWORD2}\napi_key: your-key-123\nsecret: null\n",
    "passes.yaml": "forward_pass: float16\ndb_secret: prod/db-v2\n",
    "passes.py": 'first_pass = "layer1"\nSECRET = "prod/llm-v2"\nclient_secret = "client2.json"\n',
    "inference.py": """
password = os.environ["DB_PASSWORD2"]
client = OpenAI(api_key="EMPTY", base_url=f"https://{user}:{password}@{host}/v1")
secret = boto3.client("secretsmanager").get_secret_value(SecretId="prod/db-2")
api_key = base64_key
tokenizer.pad_token = "[PAD1]"
""",
}


@pytest.mark.parametrize("target", ["sagemaker", "hf-endpoint"])
@pytest.mark.parametrize(("name", "content", "line", "kind"), SECRETS, ids=range(len(SECRETS)))
def test_a_secret_is_named_by_file_line_and_kind_but_not_shown(
    tmp_path, caplog, target, name, content, line, kind
):
    code = put(tmp_path / "code", {"inference.py": "", name: content})
    with pytest.raises(LoadError, match=rf"code/{name}, line {line}: \S*{kind}") as caught:
        plan(model(tmp_path / "model"), code=code, target=target)
    assert not [value for value in VALUES if value in str(caught.value) + caplog.text]


@pytest.mark.parametrize(
    ("files", "settings", "place"),
    [
        ({"chat_template.jinja": GITHUB}, {}, "chat_template.jinja"),
        ({"code/inference.py": "def model_fn(at): ...", "id_rsa": PRIVATE_KEY}, {}, "id_rsa"),
        ({}, {"default_prompt": f"Use {GITHUB}"}, "sagegen.toml"),
    ],
    ids=range(3),
)
def test_the_models_files_and_the_settings_are_checked_too(tmp_path, files, settings, place):
    with pytest.raises(LoadError, match=rf"{place}, line"):
        plan(model(tmp_path, files), overrides=settings)


@pytest.mark.parametrize("name", HARMLESS)
def test_what_only_speaks_of_secrets_passes(name):
    assert [secret.allowance for secret in find_secrets(Entry.of(name, HARMLESS[name].encode()))] == []


def test_a_variable_that_only_sounds_like_a_secret_is_none():
    harmless = {"FIRST_PASS": "greedy", "EOS_TOKEN": "</s>", "DB_SECRET": "prod/llm-v2"}
    assert [name for name, value in harmless.items() if looks_secret(name, value)] == []
    assert all(looks_secret(name, PASSWORD) for name in ("DB_PASS", "DB_SECRET", "PIP_TOKEN"))


def test_the_examples_and_our_own_code_raise_no_alarm():
    paths = [path for folder in ("code", "examples") for path in (ROOT / folder).rglob("*.py")]
    assert len(paths) > 100
    assert [secret.allowance for path in paths for secret in find_secrets(Entry.of(path.name, path))] == []


def test_what_is_left_out_or_removed_does_not_stop_the_packaging(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", HUB)
    saved = {"sagegen.toml": f'api_key = "{PASSWORD}"', "tokenizer_config.json": {"token": HUB}}
    private = [".env", ".git/config", "prod.env", "old/sagegen.toml", "trial.ipynb", "keys.zip", "mine.p12"]
    code = put(tmp_path / "code", {"inference.py": "", "requirements.txt": f"# {GITHUB}"})
    put(code, dict.fromkeys(private, f"PASSWORD={PASSWORD} {HUB}"))
    bundle = plan(model(tmp_path / "model", saved), code=code)
    everything = b"".join(entry.read() for entry in bundle.entries)
    assert not [value for value in VALUES if value.encode() in everything]


def test_an_allowance_passes_one_kind_on_one_line_of_one_file(tmp_path):
    folder = model(tmp_path / "model")
    allowed = {
        "inference.py": "",
        "a.txt": GITHUB,
        ".sagegenallow": "# a sample\r\ncode/a.txt:1:github-pat\r\n",
    }
    others = [{"a.txt": f"{GITHUB}\n{GITHUB}"}, {"a.txt": f"{GITHUB} {HUB}"}, {"b.txt": GITHUB}]
    for number, more in enumerate(others):
        with pytest.raises(LoadError, match=r"\.sagegenallow") as caught:
            plan(folder, code=put(tmp_path / str(number), allowed | more))
        assert "code/a.txt:1:github-pat" not in str(caught.value)

    write_folder(plan(folder, code=put(tmp_path / "code", allowed)), tmp_path / "bundle")
    assert "code/a.txt" in [entry.name for entry in plan(tmp_path / "bundle").entries]


def test_the_lines_that_the_refusal_gives_work_in_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = model(tmp_path / "model", {"chat_template.jinja": f"{GITHUB}\n{AWS_ID}"})
    with pytest.raises(LoadError) as caught:
        plan(folder)
    Path(".sagegenallow").write_text(str(caught.value).partition("current folder:")[2])
    assert "chat_template.jinja" in [entry.name for entry in plan(folder).entries]


def test_the_images_build_context_holds_none_of_a_users_files(tmp_path, monkeypatch):
    monkeypatch.chdir(put(tmp_path / "here", {"credentials": AWS_SECRET}))
    container.write_context(tmp_path / "context")
    assert {name.partition("/")[0] for name in listing(tmp_path / "context")} == {"Dockerfile", "sagegen"}
