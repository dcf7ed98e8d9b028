"""Which of a user's files are packed, and that none of the others goes unmentioned."""

import subprocess

import pytest

from sagegen.errors import LoadError
from sagegen_deploy.bundle import plan
from sagegen_deploy.bundle.archive import write_folder
from support.checkpoints import listing, model, put

pytestmark = pytest.mark.usefixtures("hub")

OWN_MODEL = "def model_fn(at): return load(at)\n"
LEFTOVERS = [
    "optimizer.pt", "scheduler.pt", "rng_state_0.pth", "trainer_state.json", "training_args.bin",
    "out/checkpoint-500/model.safetensors", "runs/a/events.out.tfevents.1", "wandb/run-1/config.yaml",
    "data/train.csv", "data/Validation-0001.parquet", "train.json", "reviews.xlsx", "trial.ipynb", "prod.env",
    "v1.tar.gz", "sagegen.toml.bak", ".git/config", "venv/pyvenv.cfg", "data/train.json.gz", "train.pkl",
    "train.npy", "train.source", "train_clean.json", "train/0001.txt", "alpaca_data.json", "customers.sqlite",
    "optim.pt", "optimizer_state.pt", "optimizer.safetensors",
]  # fmt: skip


def theirs(bundle):
    """The user's files in code/, but for the script."""
    names = {entry.name.removeprefix("code/") for entry in bundle.entries if entry.name.startswith("code/")}
    ours = {"inference.py", "handler.py", "requirements.txt", ".sagegenignore"}
    return {name for name in names - ours if not name.startswith("sagegen/")}


def from_code(tmp_path, files, names=()):
    code = put(tmp_path / "code", {"inference.py": ""} | dict.fromkeys(names, "") | files)
    return theirs(plan(model(tmp_path / "model"), code=code, pinned=False))


@pytest.mark.parametrize("target", ["sagemaker", "hf-endpoint"])
@pytest.mark.parametrize("place", ["code", "model", "model/code"])
@pytest.mark.parametrize("script", ["", OWN_MODEL], ids=["engine", "own model"])
def test_leftovers_stay_out_and_each_is_accounted_for(tmp_path, target, place, script):
    code = put(tmp_path / "code", {"inference.py": script})
    put(tmp_path / place, dict.fromkeys(LEFTOVERS, "left over"))
    bundle = plan(model(tmp_path / "model"), code=code, target=target)
    assert [entry.name for entry in bundle.entries if entry.read() == b"left over"] == []
    for name in LEFTOVERS:
        assert any((tmp_path / place / name).is_relative_to(path) for path in bundle.left_out)


def test_files_that_only_sound_like_leftovers_are_packed(tmp_path):
    names = {
        "scheduler.py",
        "train_config.json",
        "dev.json",
        "valid_labels.txt",
        "env.py",
        "runs.py",
        "head.pt",
    }
    assert from_code(tmp_path, {}, names) == names


@pytest.mark.parametrize(
    ("script", "packed"),
    [
        ("def predict_fn(body, model): return body['data'], body.get('data'), {'data': 1}", []),
        ("open(HERE / 'data' / 'labels.csv')", ["data/labels.csv"]),
        ("open(f'{here}/data/words_{language}.csv')", ["data/words_de.csv"]),
        ("os.listdir('data')", ["data/labels.csv", "data/words_de.csv"]),
        ("from tools.reading import labels\nprint(labels)", ["data/labels.csv"]),
        ("yaml.safe_load(open('paths.yaml'))", ["data/labels.csv"]),
        ("def train(): open('data/train.csv')\nif __name__ == '__main__': train()", []),
        ("def read(): open('data/labels.csv')\ndef input_fn(body, kind): read()", ["data/labels.csv"]),
    ],
    ids=range(8),
)
def test_a_table_is_packed_when_the_script_names_it(tmp_path, script, packed):
    others = {
        "tools/reading.py": "labels = open('data/labels.csv')",
        "tools/training.py": "open('data/train.csv')",
        "paths.yaml": "labels: data/labels.csv",
    }
    tables = ["data/labels.csv", "data/words_de.csv", "data/train.csv"]
    assert from_code(tmp_path, {"inference.py": script} | others, tables) == {*others, *packed}


@pytest.mark.parametrize("name", ["data/train.csv", "optimizer.pt", "prod.env"])
def test_a_private_file_that_the_script_names_takes_a_decision(tmp_path, name):
    with pytest.raises(LoadError, match=f"`!/{name}` to pack it, or `/{name}` to leave it out"):
        from_code(tmp_path, {"inference.py": f"open('{name}')"}, [name])
    assert from_code(tmp_path, {".sagegenignore": f"/{name}"}) == set()
    assert from_code(tmp_path, {".sagegenignore": f"data/\r\n!/{name}\r\n".encode("utf-16")}) == {name}


def test_a_checkpoint_that_the_script_names_is_packed_without_its_training_state(tmp_path):
    script = "load('checkpoint-2'), open('config.json')"
    files = [f"checkpoint-{n}/{name}" for n in (1, 2) for name in ("config.json", "a.bin", "optimizer.pt")]
    assert from_code(tmp_path, {"inference.py": script}, files) == set(files[3:5])


def test_gitignore_is_read_as_git_reads_it(tmp_path):
    rules = {
        ".gitignore": b"*.out\n/project/outer.txt\n# caf\xe9\n",
        "project/.gitignore": "\ufeffbuild/\r\n/top.txt\r\n!keep.out\r\n!\r\n[w-v]\nd/*\n!d/kept/\n**/x/y",
        "project/a/.gitignore": "!build/\n*.txt\n!b.txt\n\\#odd\n",
    }
    names = [
        "outer.txt",
        "top.txt",
        "c/top.txt",
        "a.out",
        "keep.out",
        "build/keep.out",
        "c/build",
        "a/build/n",
    ]
    names += [
        "a/a.txt",
        "a/b.txt",
        "a/#odd",
        "d/n",
        "d/kept/n",
        "d/other/n",
        "c/x/y",
        "c/x/z",
        "a/build/n.out",
    ]
    repository = put(tmp_path / "repository", rules)
    code = put(repository / "project", dict.fromkeys([*names, "inference.py"], ""))
    subprocess.run(["git", "init", "--quiet", repository], check=True)
    listed = subprocess.check_output(
        ["git", "ls-files", "-o", "--exclude-per-directory=.gitignore"], cwd=code
    )
    expected = set(listed.decode().splitlines()) & set(names)
    assert 5 < len(expected) < len(names) - 5
    assert theirs(plan(model(tmp_path / "model"), code=code)) == expected


def test_a_folder_that_is_itself_ignored_is_not_emptied(tmp_path):
    put(tmp_path, {".git/HEAD": "", ".gitignore": "code/"})
    assert from_code(tmp_path, {}, ["prompt.txt"]) == {"prompt.txt"}


def test_what_git_ignores_and_the_script_needs_is_packed(tmp_path):
    script = "import lib.words\nopen('private/labels.json')\nload('reranker')"
    needed = {"lib/__init__.py", "lib/words.py", "private/labels.json", "reranker/a.onnx"}
    others = [
        "head.pt",
        "lib/dump.json",
        "private/customers.json",
        "outputs/model.safetensors",
        "local_settings.py",
    ]
    assert from_code(tmp_path, {"inference.py": script, ".gitignore": "*"}, [*needed, *others]) == needed


@pytest.mark.parametrize(
    ("script", "packed"),
    [
        ("for key in ('inputs', 'data'): print(key, dict(kind='data'))", False),
        ("get('https://api.example.com/v1/data'), get(f'{host}/v1/data'), 'text/csv'", False),
        ("fetch('s3://bucket/data/train.csv'), open(f'/tmp/{name}.csv', 'w')", False),
        ("NAME = 'data'\nos.listdir(os.path.join(here, NAME))", True),
        ("index(folder='data')", True),
        ("index(f'{model_dir}/code/data/')", True),
    ],
    ids=range(6),
)
def test_an_ignored_folder_is_packed_only_when_its_name_is_used_as_a_path(tmp_path, script, packed):
    inside = {"data/customers.csv", "data/patients.h5"}
    files = {"inference.py": script, ".gitignore": "data/\ncsv/\n*.ckpt"}
    names = [*inside, "data/train.csv", "csv/customers.csv", "last.ckpt"]
    assert from_code(tmp_path, files, names) == (inside if packed else set())


def test_ignored_weights_and_likely_data_are_packed_when_the_script_names_them(tmp_path):
    script = "load('head.pt'), load('ranker'), open('ranker/config.json'), open(f'{a}_data.json'), 'a.db'"
    needed = {"head.pt", "ranker/config.json", "ranker/model.pt", "de_data.json", "a.db"}
    assert from_code(tmp_path, {"inference.py": script, ".gitignore": "*.pt"}, [*needed, "b.pt"]) == needed


def test_what_the_requirements_name_is_packed(tmp_path):
    files = {"requirements.txt": "./dist/mine-1.0.tar.gz", ".gitignore": "dist/"}
    assert from_code(tmp_path, files, ["dist/mine-1.0.tar.gz", "dist/old.zip"]) == {"dist/mine-1.0.tar.gz"}


def test_a_scripts_model_is_whole_though_git_ignores_it(tmp_path):
    parts = [
        "weights.pt",
        "vocab.txt",
        "out/final/a.bin",
        "out/final/modules.json",
        "out/final/1_Pool/x.json",
    ]
    files = dict.fromkeys([*parts, "notes.txt", "out/predictions.txt"], "")
    folder = put(tmp_path, files | {".gitignore": "*.pt\n*.txt\nout/", "code/inference.py": OWN_MODEL})
    bundle = plan(folder)
    assert {entry.name for entry in bundle.entries} & files.keys() == set(parts)


def test_a_file_beside_the_engines_model_is_packed_when_a_hook_names_it(tmp_path):
    script = "def input_fn(body, kind): open('/opt/ml/model/labels.json')"
    bundle = plan(model(tmp_path, {"labels.json": "", "notes.json": "", "code/inference.py": script}))
    assert "labels.json" in [entry.name for entry in bundle.entries]
    assert bundle.left_out == {tmp_path / "notes.json": "not needed by the engine"}


def test_a_link_out_of_the_folder_is_followed_only_to_what_is_needed(tmp_path):
    far = put(tmp_path / "far", dict.fromkeys(["diary.txt", "shared/words.py", "photos/a.png", "a.pt"], ""))
    code = put(tmp_path / "code", {"inference.py": "import shared.words", "near.txt": ""})
    for path in far.iterdir():
        (code / path.name).symlink_to(path)
    (code / "alias.txt").symlink_to("near.txt")
    (far / "shared/back").symlink_to(code)
    assert from_code(tmp_path, {"inference.py": "import shared.words\nload('a.pt')"}) == {
        "shared/words.py", "a.pt", "near.txt", "alias.txt",
    }  # fmt: skip


def test_a_snapshot_in_the_hubs_cache_is_whole(tmp_path):
    blobs = put(tmp_path / "blobs", {"handler.py": "class EndpointHandler: ...", "extra.json": ""})
    snapshot = tmp_path / "snapshots/main"
    snapshot.mkdir(parents=True)
    for name in listing(blobs):
        (snapshot / name).symlink_to(blobs / name)
    assert {"handler.py", "extra.json"} < {entry.name for entry in plan(snapshot).entries}


def test_the_script_itself_cannot_be_ignored(tmp_path):
    code = put(tmp_path / "code", {"handler.py": "class EndpointHandler: ...", ".sagegenignore": "*"})
    assert code / "handler.py" in plan(model(tmp_path / "model"), code=code).inputs


def test_a_bundle_keeps_its_files_when_it_is_packaged_again_and_is_not_packed_into_the_next(tmp_path):
    code = put(tmp_path / "code", {"inference.py": ""})
    write_folder(plan(model(tmp_path / "model"), code=code), code / "bundle")
    put(code / "bundle/code", {"data/train.csv": ""})  # as an earlier release packed it
    assert theirs(plan(code / "bundle")) == {"data/train.csv"}
    assert theirs(plan(tmp_path / "model", code=code)) == set()


def test_a_folder_that_is_called_vendored_is_the_users_own_outside_a_bundle(tmp_path):
    assert theirs(plan(model(tmp_path, {"code/inference.py": "", "code/vendored/a.py": ""}))) == {
        "vendored/a.py"
    }


def test_settings_that_would_not_apply_are_refused(tmp_path):
    with pytest.raises(LoadError, match=r"sagegen\.toml would not apply"):
        from_code(tmp_path, {"sagegen.toml": "threads = 2"})
    folder = model(tmp_path / "both", {"inference.py": "", "sagegen.toml": "threads = 2"})
    assert plan(folder, code=folder).source.settings.threads == 2
