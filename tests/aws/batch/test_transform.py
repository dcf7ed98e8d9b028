"""Batch Transform."""

import gzip
import json
import signal

import pytest

import sagegen
import sagegen_deploy
from sagegen.protocol import decode
from support.cloud import ROLE, transform
from support.cloud.commands import echo, finish, run, start
from support.cloud.shapes import check_call
from support.server import wait_for

integration = pytest.mark.integration
PLACES = ("--input", "s3://data/in/", "--output", "s3://data/out", "--role", ROLE)
LINE = '{"inputs": "Hello"}\n'


def put(cloud, files):
    cloud.client("s3").create_bucket(Bucket="data")
    for name, content in files.items():
        cloud.client("s3").put_object(Bucket="data", Key=f"in/{name}", Body=content)


def results(cloud, name):
    body = cloud.client("s3").get_object(Bucket="data", Key=f"out/{name}.out")["Body"].read()
    return [json.loads(line) if line else None for line in body.splitlines()]


def beside_the_data(cloud):
    return [each for each in cloud.everything() if not each.startswith("s3://data/")]


@integration
def test_each_record_gets_its_line_in_order(cloud, tiny_t5):
    prompts, short = ["One, two", "Good morning", "Why?"], {"parameters": {"max_new_tokens": 6}}
    with sagegen.load(tiny_t5, **short) as model:
        expected = [model.generate(prompt) for prompt in prompts]
    lines = [json.dumps({"id": number, "inputs": prompt}) for number, prompt in enumerate(prompts)]
    put(cloud, {"a.jsonl": "\n".join([lines[0], "", "not JSON", lines[1]]), "b.jsonl": lines[2] + "\n"})

    done = run(
        "transform", tiny_t5, *PLACES, "--instances", 2, "--set", "parameters.max_new_tokens=6", "--json"
    ).json
    first, blank, bad, second = results(cloud, "a.jsonl")
    answers = [(each["id"], each["generated_text"]) for each in (first, second, *results(cloud, "b.jsonl"))]
    assert answers == list(enumerate(expected)) and blank is None and "error" in bad
    assert cloud.params("CreateTransformJob")["TransformResources"]["InstanceCount"] == 2
    assert run("status", done["name"], "--json").json["status"] == "Completed"
    assert "Ready at" in run("logs", done["name"]).out

    cloud.calls.clear()
    put(cloud, {"column.csv.gz": gzip.compress(b'inputs\r\n"One, two"\r\nGood morning\r\n')})
    again = sagegen_deploy.transform(tiny_t5, "s3://data/in/column", "s3://data/out/", role=ROLE, **short)
    header, *rows = results(cloud, "column.csv.gz")
    assert header is None and [row["generated_text"] for row in rows] == expected[:2]
    assert cloud.changes(s3=True) == ["CreateTransformJob"]

    put(cloud, {"text.txt": "One, two\n\nGood morning\n"})
    sagegen_deploy.transform(tiny_t5, "s3://data/in/text", "s3://data/out/", role=ROLE, **short)
    assert [row and row["generated_text"] for row in results(cloud, "text.txt")] == [
        expected[0],
        None,
        expected[1],
    ]

    run("delete", again.name)
    assert beside_the_data(cloud) == []


@integration
def test_a_table_is_split_across_the_instances_and_comes_back_as_one_file(cloud, tiny_t5, tmp_path):
    table = 'Reviews\nid;Body\n1;"One\ntwo"\n2;\n3;Café\n4;Why?\n'.encode("utf-8-sig")
    (tmp_path / "in.csv").write_bytes(table)
    put(cloud, {"in.csv": table})
    flags = ("--template", "Say: {body}", "--set", "parameters.max_new_tokens=6")
    local = ("--input", tmp_path / "in.csv")
    run("generate", tiny_t5, *local, *flags, "-o", tmp_path / "expected.csv", status=1)
    expected = (tmp_path / "expected.csv").read_bytes()

    flags = ("transform", tiny_t5, *flags, "--role", ROLE, "--instances", 2, "--json")
    done = run(*flags, *local, "-o", tmp_path / "out.csv", status=1)
    assert (tmp_path / "out.csv").read_bytes() == expected and "1 of 4 records" in done.err
    assert cloud.params("CreateTransformJob")["TransformResources"]["InstanceCount"] == 2
    assert not [each for each in cloud.everything() if "/tables/" in each]
    run("delete", done.json["name"])

    # The job ends while nobody waits, and the same command then only joins its answers.
    cloud.sagemaker.polls = -1
    flags += ("--input", "s3://data/in/in.csv", "-o", "s3://data/answers.csv")
    process = start(*flags)
    job = wait_for(
        lambda: next(
            (one for one in cloud.sagemaker.resources["TransformJob"].values() if one.status == "InProgress"),
            None,
        )
    )
    process.send_signal(signal.SIGINT)
    name = finish(process).expect(130).err.split("sagegen delete ")[-1].split()[0]
    cloud.sagemaker.polls = job.polls = 1
    wait_for(
        lambda: (
            cloud.client("sagemaker").describe_transform_job(TransformJobName=job.name)["TransformJobStatus"]
            == "Completed"
        )
    )
    run(*flags, status=1)
    assert cloud.changes().count("CreateTransformJob") == 2
    assert cloud.client("s3").get_object(Bucket="data", Key="answers.csv")["Body"].read() == expected
    run("delete", name)
    assert beside_the_data(cloud) == []


@pytest.mark.parametrize(
    ("files", "flags", "message"),
    [
        ({}, (), "matches no file"),
        ({"a.jsonl": LINE}, ("--instances", 2), "has 1 for --instances 2"),
        ({"a.jsonl": LINE, "b.csv": "Hello"}, (), "different kinds"),
        ({"part-0": LINE}, (), "Give --format"),
        ({"a.json": '[\n  {"inputs": "Hello"}\n]'}, (), "is not JSON Lines"),
        ({"a.csv": "id,inputs\n1,Hello\n"}, (), "without the header"),
        ({"a.csv": '"two\nlines"\n'}, (), "a record of several lines"),
        ({"a.csv": "id;inputs\n1;Hello\n"}, (), "without the header"),
        ({"a.csv": "id;question\n1;Hello\n2;\n"}, (), "separated by ';'"),
        ({"a.csv": "Survey\ninputs\nHello\n"}, (), "a title"),
        ({"a.csv": "prompt\nWhy?\nprompt\n"}, (), "may be the header again"),
        ({"a.csv": "question\nWhy?\n"}, (), "--header present"),
        ({"a.csv": "text\nWhy?\n", "b.csv": "Hello\n"}, ("--header", "present"), "different headers"),
        ({"a.txt": "id\tinputs\n1\tHello\n"}, (), "starts like a table"),
        ({"a.txt": "One\rTwo\r"}, (), "CR alone"),
        ({"a.txt": "One\nTwo\n".encode("utf-16")}, (), "Save it as UTF-8"),
        ({"a.txt": "写一个文章\n".encode("gbk")}, (), "--encoding"),
        ({"a.csv": "1,a\nid,inputs\n2,b\n"}, ("--header", "2"), "needs a name such as answers.csv"),
        ({"a.jsonl.gz": LINE}, (), "not a gzip file"),
        ({"a.jsonl": LINE}, ("--output", "s3://data/in/out"), "would read these results"),
        ({"a.jsonl": LINE}, ("--input", "data/in", "-o", "out.csv"), "neither a file nor an s3://"),
        ({"a.csv": "id,body\n1,a\n"}, ("--column", "body"), "needs a name such as answers.csv"),
        ({"a.csv": "id,body\n1,a\n"}, ("--column", "body", "-o", "out.csv"), "one object, not a prefix"),
        (
            {"a.csv": "id,body\n"},
            ("--input", "s3://data/in/a.csv", "--column", "b", "-o", "a.csv"),
            "no column",
        ),
        (
            {"a.jsonl": LINE},
            ("--instance-type", "ml.p5.48xlarge"),
            "not an instance type for Batch Transform",
        ),
    ],
)
def test_input_that_would_fail_the_job_is_refused_first(cloud, files, flags, message):
    put(cloud, files)
    assert message in run("transform", "no/such/folder", *PLACES, *flags, status=1).err
    assert cloud.changes(s3=True) == []


@pytest.mark.parametrize(
    ("saved", "flags", "prompts"),
    [
        (b'inputs\r\n"One, two"\r\ninputs\r\nThree\r\n', (), [None, "One, two", None, "Three"]),
        (b"Prompt\nask\n```\n", (), [None, "ask", "```"]),
        (b"text\n---\ntext\nOne\n", ("--header", "present"), [None, "---", None, "One"]),
        (b"Define hello\nprompt\n", ("--header", "absent"), ["Define hello", "prompt"]),
        (
            "问题\n写一个文章\n".encode("gbk"),
            ("--header", "present", "--encoding", "GBK"),
            [None, "写一个文章"],
        ),
    ],
)
def test_the_jobs_content_type_lets_each_line_be_read_alone(
    cloud, tiny_t5, monkeypatch, saved, flags, prompts
):
    put(cloud, {"a.csv": saved})
    job = run("transform", tiny_t5, *PLACES, *flags, "--dry-run", "--json").json[-1]["params"]
    monkeypatch.setenv("SAGEMAKER_BATCH", "true")
    parts = [decode(line, job["TransformInput"]["ContentType"]) for line in saved.splitlines(True)]
    assert parts == [[{"inputs": prompt}] if prompt else [] for prompt in prompts]


def test_a_dry_run_stays_within_sagemakers_limits(cloud, tiny_t5):
    flags = (
        "--instance-type",
        "ml.g5.12xlarge",
        "--kms-key",
        "alias/k",
        "--bucket",
        "models",
        "--dry-run",
        "--json",
    )
    model, job = run("transform", tiny_t5, *PLACES, *flags).json
    check_call(**model)
    check_call(**job)
    variables, job = model["params"]["PrimaryContainer"]["Environment"], job["params"]
    assert job["MaxConcurrentTransforms"] * job["MaxPayloadInMB"] == 100
    assert int(variables["SAGEGEN_REQUEST_TIMEOUT"]) < job["ModelClientConfig"]["InvocationsTimeoutInSeconds"]
    assert (
        job["TransformOutput"]["KmsKeyId"] == "alias/k" and "VolumeKmsKeyId" not in job["TransformResources"]
    )
    assert cloud.calls == []


def test_a_failed_job_shows_its_reason_and_log(cloud, tmp_path):
    put(cloud, {"a.jsonl": LINE})
    said = run("transform", echo(tmp_path, "dead"), *PLACES, status=1).err
    assert (
        "failed to respond to ping" in said
        and "the weights are cursed" in said
        and "No job is running" in said
    )
    command = said.splitlines()[-1].split()[1:]
    assert [(row["name"], row["status"]) for row in run("list", "--json").json] == [(command[1], "Stored")]
    run(*command)
    assert beside_the_data(cloud) == []


def test_deleting_a_job_spares_one_that_writes_elsewhere(cloud, tmp_path):
    put(cloud, {"a.jsonl": LINE})
    run("transform", echo(tmp_path, "dead"), *PLACES, "--output", "s3://data/theirs", status=1)
    (theirs,) = cloud.sagemaker.resources["TransformJob"].values()
    theirs.status = "InProgress"
    before = cloud.everything()
    said = run("transform", echo(tmp_path, "dead"), *PLACES, status=1).err
    run(*said.splitlines()[-1].split()[1:])
    assert cloud.everything() == before


@integration
@pytest.mark.parametrize("then", ["rerun", "delete"])
def test_an_interrupted_job_goes_on(cloud, tiny_t5, then):
    put(cloud, {"a.jsonl": LINE})
    cloud.sagemaker.polls = -1  # for ever
    arguments = ("transform", tiny_t5, *PLACES, "--set", "parameters.max_new_tokens=6")
    process = start(*arguments)
    (job,) = wait_for(lambda: cloud.sagemaker.resources["TransformJob"]).values()
    process.send_signal(signal.SIGINT)
    said = finish(process).expect(130).err
    assert f"The job {job.name} may be running" in said
    assert [row["mode"] for row in run("list", "--json").json] == ["batch"]

    cloud.sagemaker.polls = job.polls = 2
    if then == "rerun":
        run(*arguments)
        assert cloud.changes().count("CreateTransformJob") == 1 and len(results(cloud, "a.jsonl")) == 1
    run(*said.splitlines()[-1].split()[1:])
    assert job.status == ("Completed" if then == "rerun" else "Stopped")
    assert beside_the_data(cloud) == []


def put_object(cloud, key, body):
    cloud.client("s3").put_object(Bucket="data", Key=key, Body=body)


@pytest.mark.parametrize(
    ("places", "theirs"),
    [
        (("--input", "s3://data/in/", "-o", "s3://data/out"), "s3://data/out/a.csv.out"),
        (
            ("--input", "s3://data/in/a.csv", "--column=inputs", "-o", "s3://data/out/b.csv"),
            "s3://data/out/b.csv",
        ),
        (("--input", "s3://data/in/a.csv", "--column=inputs", "-o", "b.csv"), "b.csv"),
    ],
)
def test_only_an_output_of_sagegens_is_replaced(cloud, tmp_path, monkeypatch, places, theirs):
    monkeypatch.chdir(tmp_path)
    put(cloud, {"a.csv": "inputs\nHello\n"})
    put_object(cloud, "out/a.csv.out", "theirs")
    put_object(cloud, "out/b.csv", "theirs")
    (tmp_path / "b.csv").write_text("theirs")
    command = ("transform", echo(tmp_path), *places, "--role", ROLE)
    assert f"{theirs} exists, and is not as sagegen wrote it" in run(*command, status=1).err
    assert cloud.changes(s3=True) == []
    run(*command, "--force")
    run(*command)
    assert cloud.changes().count("CreateTransformJob") == 2


def test_an_output_that_appears_during_the_job_is_kept_and_so_are_the_answers(cloud, tmp_path, monkeypatch):
    def run_job(sagemaker, job, real=transform.run):
        put_object(cloud, "b.csv", "theirs")
        return real(sagemaker, job)

    monkeypatch.setattr(transform, "run", run_job)
    put(cloud, {"a.csv": "inputs\nHello\n"})
    command = (
        "transform",
        echo(tmp_path),
        "--input",
        "s3://data/in/a.csv",
        "--column=inputs",
        "--role",
        ROLE,
    )
    assert "add --force" in run(*command, "-o", "s3://data/b.csv", status=1).err
    assert cloud.client("s3").get_object(Bucket="data", Key="b.csv")["Body"].read() == b"theirs"
    run(*command, "-o", "s3://data/b.csv", "--force")
    assert b"v1 Hello" in cloud.client("s3").get_object(Bucket="data", Key="b.csv")["Body"].read()
    assert cloud.changes().count("CreateTransformJob") == 1


def test_a_cell_that_excel_cannot_hold_is_refused_before_the_job(cloud, tmp_path):
    (tmp_path / "in.csv").write_text(f"body,notes\na,{'x' * 40_000}\n")
    places = ("--input", tmp_path / "in.csv", "-o", tmp_path / "out.xlsx")
    assert "40,000 characters" in run("transform", "no/such", *places, "--column=body", status=1).err


def test_python_counts_a_tables_cut_answers_and_warnings(cloud, tmp_path):
    script = """
def model_fn(folder):
    return "its own"

def predict_fn(data, model):
    notes = {"cut": {"truncated": True, "warnings": ["Too long."]}, "lost": {"warnings": ["Lost <."]}}
    return [{"generated_text": "so far", **notes.get(data["inputs"], {})}]
"""
    model = echo(tmp_path)
    (model / "code/inference.py").write_text(script)
    (tmp_path / "in.csv").write_text("n,body\n1,cut\n2,lost\n3,fine\n")
    result = sagegen_deploy.transform(
        model, tmp_path / "in.csv", tmp_path / "out.csv", column="body", role=ROLE
    )
    assert (result.errors, result.warnings) == (1, 1)
    assert (tmp_path / "out.csv").read_text().splitlines() == [
        "n,body,generated_text,warnings,truncated,error,error_type",
        "1,cut,so far,,true,Too long.,truncated",
        "2,lost,so far,Lost <.,,,",
        "3,fine,so far,,,,",
    ]


@integration
def test_a_table_and_a_file_of_prompts_get_the_chat_template(cloud, tiny_llama, tmp_path):
    with sagegen.load(tiny_llama) as model:
        expected = model.generate([{"role": "user", "content": "Hello"}], max_new_tokens=5)
        assert expected != model.generate("Hello", max_new_tokens=5)
    put(cloud, {"a.txt": "Hello\n"})
    command = ("transform", tiny_llama, "--set", "parameters.max_new_tokens=5")
    run(*command, *PLACES)
    assert results(cloud, "a.txt") == [{"generated_text": expected}]
    run(*command, "--input", "s3://data/in/a.txt", "-o", tmp_path / "out.jsonl", "--role", ROLE)
    assert json.loads((tmp_path / "out.jsonl").read_text()) == {"generated_text": expected}
    job = run(*command, *PLACES, "--raw", "--dry-run", "--json").planned("CreateTransformJob")
    assert job["TransformInput"]["ContentType"] == "text/plain"


@pytest.mark.parametrize(
    ("flags", "ending"), [((), "; chat=true"), (("--chat",), "; chat=true"), (("--raw",), "")]
)
def test_json_lines_under_a_prefix_get_the_chat_template(cloud, tiny_llama, flags, ending):
    put(cloud, {"a.jsonl": LINE})
    job = run("transform", tiny_llama, *PLACES, *flags, "--dry-run", "--json").planned("CreateTransformJob")
    assert job["TransformInput"]["ContentType"] == f"application/jsonlines{ending}"


def test_the_headers_number_is_taken_from_s3_to_s3(cloud, tiny_t5):
    put(cloud, {"a.csv": "1,a\nid,inputs\n2,b\n"})
    places = ("--input", "s3://data/in/a.csv", "-o", "s3://data/out.csv", "--role", ROLE)
    job = run("transform", tiny_t5, *places, "--header", "2", "--dry-run", "--json").planned(
        "CreateTransformJob"
    )
    assert job["TransformInput"]["ContentType"] == "application/jsonlines"
