"""The choice of instance, from the headers of files that are as large as real ones but hold nothing."""

import gzip
import json
import os
import re
from dataclasses import replace
from importlib.metadata import distribution

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

import sagegen
from sagegen.sources import locate
from sagegen_deploy.aws.arguments import EndpointOptions
from sagegen_deploy.aws.choices import EndpointChoices
from sagegen_deploy.aws.client.exceptions import DeployError
from sagegen_deploy.aws.containers import OwnImage, StockServer, Toolkit
from sagegen_deploy.aws.containers.vllm.memory import VllmMemory
from sagegen_deploy.aws.sizing import instances
from sagegen_deploy.aws.sizing.disk import check_disk
from sagegen_deploy.aws.sizing.footprint import Footprint
from sagegen_deploy.aws.sizing.sizer import Sizer
from sagegen_deploy.bundle import plan
from support import checkpoints, tiny
from support.cloud import ROLE
from support.cloud.commands import run
from support.hub import running_hub

LLAMA_7B = {
    "model_type": "llama", "num_hidden_layers": 32, "num_attention_heads": 32, "hidden_size": 4096,
    "max_position_embeddings": 4096,
}  # fmt: skip
FLAN_BASE = {
    "model_type": "t5", "is_encoder_decoder": True, "num_layers": 12, "num_heads": 12, "d_model": 768,
    "d_kv": 64, "n_positions": 512,
}  # fmt: skip
LLAMA_70B = {
    "model_type": "llama", "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8,
    "hidden_size": 8192, "intermediate_size": 28672, "max_position_embeddings": 8192,
}  # fmt: skip
GPT = {"model_type": "gpt2", "n_layer": 36, "n_head": 20, "n_embd": 1280, "n_positions": 1024}
UNTUNED = FLAN_BASE | {"model_type": "longt5", "architectures": ["LongT5ForConditionalGeneration"]}


def hollow(folder, config, billions, kind="F16"):
    """A sparse checkpoint, which takes no room on disk."""
    count = int(billions * 1e9)
    size = count * (4 if kind == "F32" else 2)
    header = json.dumps({"weight": {"dtype": kind, "shape": [count], "data_offsets": [0, size]}}).encode()
    files = {"config.json": config, "model.safetensors": len(header).to_bytes(8, "little") + header}
    with (checkpoints.model(folder, files) / "model.safetensors").open("ab") as file:
        file.truncate(8 + len(header) + size)
    return folder


def sizes(folder, code=None, container=StockServer, **settings):
    bundle = plan(folder, overrides=settings, code=code, pinned=False)
    choices = EndpointChoices.of(EndpointOptions.parse(model=folder, name="demo"), kept={})
    return Sizer(container().memory_model(choices, bundle))


def script_sizes(folder, config, billions, kind, **settings):
    """For a script that loads the model itself."""
    code = checkpoints.put(folder / "code", {"inference.py": "def model_fn(at): return open(at)"})
    return sizes(hollow(folder / "model", config, billions, kind), code, **settings)


def on_vllm(sizer, gpus=0):
    return Sizer(VllmMemory(sizer.memory_model.footprint, asked_gpus=gpus))


def reason(sizing, container=StockServer):
    return "\n".join(sizing.describe(container().describe_load))


@pytest.mark.parametrize(
    ("config", "billions", "kind", "settings", "expected"),
    [
        (FLAN_BASE, 0.08, "F32", {}, "ml.c7i.large"),
        (FLAN_BASE, 0.25, "F32", {}, "ml.m7i.large"),  # one request fits ml.c7i.large, but no batch
        (FLAN_BASE, 0.25, "F32", {"device": "cuda"}, "ml.g5.xlarge"),
        (FLAN_BASE, 0.25, "F32", {"cache_memory": "8GB"}, "ml.m7i.xlarge"),
        (FLAN_BASE, 2.8, "F32", {}, "ml.g5.xlarge"),  # T5 never gets a T4
        (FLAN_BASE, 8, "F32", {}, "ml.g6e.xlarge"),  # its weights stay float32
        (FLAN_BASE, 8, "F32", {"dtype": "bfloat16"}, "ml.g5.xlarge"),
        (GPT, 1.5, "F32", {}, "ml.g4dn.xlarge"),
        (GPT, 1.5, "F16", {"device": "cpu", "runner": "general"}, "ml.m7i.2xlarge"),  # widened to float32
        (LLAMA_7B, 1.5, "F16", {"device": "cpu", "cache_memory": "1GB"}, "ml.m7i.large"),  # kept 16-bit
        (LLAMA_7B, 9, "F16", {}, "ml.g6e.xlarge"),  # one window fits ml.g5.xlarge
        (LLAMA_7B, 9, "F16", {"max_batch_size": 4}, "ml.g5.xlarge"),
        (LLAMA_7B, 20.5, "F16", {}, "ml.g6e.xlarge"),  # a small batch, sooner than GPUs that take turns
        (LLAMA_7B, 6.7, "F16", {}, "ml.g5.xlarge"),
        (LLAMA_7B, 6.7, "F16", {"quantize": "int8"}, "ml.g4dn.xlarge"),
        (LLAMA_7B, 6.7, "F16", {"config": {"max_position_embeddings": 32000}}, "ml.g6e.xlarge"),
        (
            LLAMA_7B | {"max_position_embeddings": 32000},
            6.7,
            "F16",
            {"max_input_tokens": 2000},
            "ml.g5.xlarge",
        ),
        (LLAMA_7B, 13, "F16", {}, "ml.g6e.xlarge"),
        (LLAMA_7B, 13, "F16", {"quantize": "nf4"}, "ml.g5.xlarge"),
        (LLAMA_7B, 70, "BF16", {}, "ml.g6e.12xlarge"),
    ],
)
def test_the_smallest_instance_that_fits(tmp_path, config, billions, kind, settings, expected):
    sizing = sizes(hollow(tmp_path, config, billions, kind), **settings).place()
    assert sizing.instance_types == [expected]
    assert reason(sizing).startswith(f"{expected} is the smallest") and "of weights" in reason(sizing)


def test_float32_that_does_not_fit_is_told_the_setting_that_rounds_it(tmp_path):
    with pytest.raises(DeployError, match=r"29\.8 GB of weights.*--set dtype=bfloat16 halves"):
        sizes(hollow(tmp_path, FLAN_BASE, 8, "F32")).place(["ml.g5.xlarge"])


def test_26_gb_for_a_24_gb_gpu_is_refused_before_the_upload(cloud, tmp_path):
    model = hollow(tmp_path / "model", LLAMA_7B, 13)
    said = run(
        "deploy", model, "--name", "demo", "--role", ROLE, "--instance-type", "ml.g5.xlarge", status=1
    ).err
    assert "24.2 GB of weights" in said and "ml.g6e.xlarge would fit" in said and "quantize=int8" in said
    assert cloud.changes(s3=True) == []


def test_a_hub_model_that_does_not_fit_is_not_even_downloaded(cloud, tmp_path, monkeypatch):
    model = hollow(tmp_path / "model", LLAMA_7B, 13)
    os.truncate(model / "model.safetensors", 1000)  # all that is read of it
    with running_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.publish("someone/large", model)
        command = ("deploy", "someone/large", "--name", "demo", "--role", ROLE, "--instance-type")
        assert "24.2 GB of weights" in run(*command, "ml.g5.xlarge", status=1).err
        assert not list((tmp_path / "cache").rglob("*.safetensors"))
        assert "cut short" in run(*command, "ml.g6e.xlarge", status=1).err


@pytest.mark.parametrize(
    ("settings", "instance", "workers", "message"),
    [
        ({"device": "cuda"}, "ml.m5.large", None, "has no GPU"),
        ({"device": "cpu"}, "ml.g5.xlarge", None, "paid for and idle"),
        ({}, "ml.m5.large", 50, "has memory for 9"),
        ({"cache_memory": "9TB"}, None, None, "does not fit even ml.m5.24xlarge"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, settings, instance, workers, message):
    with pytest.raises(DeployError, match=message):
        sizes(hollow(tmp_path, FLAN_BASE, 0.25, "F32"), **settings).place(
            [instance] if instance else [], workers
        )


@pytest.mark.parametrize(
    ("region", "priced", "config", "billions", "expected"),
    [
        ("us-east-1", (), FLAN_BASE, 0.5, "ml.m7i.large"),
        ("sa-east-1", (), FLAN_BASE, 0.5, "ml.m5.large"),
        ("sa-east-1", ("ml.m5.large", "ml.m7i.large"), FLAN_BASE, 0.5, "ml.m7i.large"),
        ("us-east-1", ("ml.m5.large", "ml.g6.xlarge"), FLAN_BASE, 0.5, "ml.m5.large"),
        ("us-east-1", ("ml.m5.large", "ml.g6.xlarge"), LLAMA_7B, 6.7, "ml.g6.xlarge"),
    ],
)
def test_the_choice_is_among_what_the_region_offers(tmp_path, region, priced, config, billions, expected):
    sizer = sizes(hollow(tmp_path, config, billions))
    assert replace(
        sizer, choices=instances.candidates(region, priced, batch=False)
    ).place().instance_types == [expected]


def test_a_type_that_is_given_is_used_and_a_small_batch_is_pointed_out(tmp_path):
    sizing = sizes(hollow(tmp_path, LLAMA_7B, 9)).place(["ml.g6e.xlarge", "ml.g5.xlarge"])
    # 20.9 GB, less 1 of runtime and 16.8 of weights, at 0.5 a request.
    assert sizing.requests == 6 and "It runs 6 requests of 1,024 tokens at once" in reason(sizing)
    (warning,) = sizing.warnings
    assert warning.startswith("ml.g5.xlarge has room for only 6") and "ml.g6e.xlarge has more" in warning
    with pytest.raises(DeployError, match=r"does not fit ml\.g4dn\.xlarge"):
        sizes(tmp_path).place(["ml.g6e.xlarge", "ml.g4dn.xlarge"])


def test_the_requests_that_fit_are_those_that_the_engine_has_cache_for(tiny_llama):
    settings = {"cache_memory": "6MB", "kernels": "torch"}
    with sagegen.load(tiny_llama, **settings) as model:
        held = model.info.cache_tokens // 1024
    assert 1 < sizes(tiny_llama, **settings).place().requests == held < 32


def test_the_toolkit_gets_an_instance_with_workers_for_a_batch(tmp_path):
    sizer = sizes(hollow(tmp_path, FLAN_BASE, 0.25, "F32"), container=Toolkit)
    sizing = sizer.place()
    assert sizing.instance_types == ["ml.m7i.xlarge"]
    assert re.search("It runs 13 requests .* through 13 toolkit workers", reason(sizing, Toolkit))
    assert sizer.place(workers=40).instance_types == ["ml.m7i.2xlarge"]
    assert sizer.place(["ml.g5.xlarge"], 28).workers == 28
    with pytest.raises(DeployError, match=r"32 is too many: ml\.g5\.xlarge has memory for 28"):
        sizer.place(["ml.g5.xlarge"], 32)


def test_vllm_is_recommended_for_a_model_that_needs_several_gpus_and_can_run_on_it(tmp_path):
    def recommended(sizer):
        return any("--engine vllm" in warning for warning in sizer.place(["ml.g6e.12xlarge"]).warnings)

    large = sizes(hollow(tmp_path / "large", LLAMA_70B, 70))
    assert recommended(large)
    assert not recommended(on_vllm(large))
    assert not recommended(Sizer(replace(large.memory_model, is_batch_job=True)))
    assert not recommended(sizes(hollow(tmp_path / "small", LLAMA_7B, 6.7)))
    assert not recommended(sizes(hollow(tmp_path / "t5", FLAN_BASE, 40)))


def test_tensor_parallelism_takes_as_many_gpus_as_divide_the_heads(tmp_path):
    large = on_vllm(sizes(hollow(tmp_path / "large", LLAMA_70B, 70)))
    assert (large.place().instance_types, large.place().gpus) == (["ml.g6e.12xlarge"], 4)
    assert large.place(["ml.g6e.48xlarge"]).gpus == 8
    assert large.place(["ml.g6e.48xlarge", "ml.g6e.12xlarge"]).gpus == 4
    with pytest.raises(DeployError, match="of whose 8 GPUs vLLM can use 4"):
        large.place(["ml.g6e.12xlarge", "ml.g5.48xlarge"])
    with pytest.raises(DeployError, match=r"is to use 8 GPUs, and ml\.g6e\.12xlarge has 4"):
        on_vllm(large, gpus=8).place(["ml.g6e.12xlarge"])

    qwen = LLAMA_7B | {"num_attention_heads": 28, "num_key_value_heads": 4, "hidden_size": 3584}
    sizing = on_vllm(sizes(hollow(tmp_path / "qwen", qwen, 7.6))).place(["ml.g5.48xlarge"])
    assert sizing.gpus == 4 and "4 of the 8 GPUs" in sizing.warnings[0]


@pytest.mark.parametrize(
    ("mode", "instance", "gigabytes", "said"),
    [
        ("serverless", None, 2, None),
        ("serverless", None, 3, "has 3 minutes"),
        ("batch", "ml.m5.12xlarge", 29, None),
        ("batch", "ml.g5.12xlarge", 31, "local disk"),
        ("async", "ml.m5.12xlarge", 31, None),
    ],
)
def test_a_start_that_may_fail_for_its_disk_or_time_gets_a_warning(mode, instance, gigabytes, said):
    warning = check_disk(mode, [instance] if instance else [], gigabytes << 30)
    assert said in warning if said else warning is None


def test_files_that_outgrow_the_disk_are_refused_before_the_upload(cloud, tmp_path):
    model = hollow(tmp_path / "small", FLAN_BASE, 1.5, "F32")  # which fits the memory once it is quantized
    flags = ("--role", ROLE, "--set", "quantize=int8", "--set", "device=cpu")
    assert (
        "has 5 GB of disk"
        in run("deploy", model, "--name", "demo", "--mode", "serverless", *flags, status=1).err
    )
    cloud.client("s3").create_bucket(Bucket="data")
    cloud.client("s3").put_object(Bucket="data", Key="in/a.txt", Body="Hello")
    places = ("--input", "s3://data/in/", "--output", "s3://data/out/")
    model = hollow(tmp_path / "large", LLAMA_7B, 17)
    assert "volume has 30 GB" in run("transform", model, *places, *flags, status=1).err
    pool = ("--instance-type", "ml.m5.large,ml.m5.xlarge")
    assert "no instance pools" in run("transform", model, *places, *flags, *pool, status=1).err
    assert cloud.changes(s3=True) == []


def test_serverless_memory(tmp_path):
    base = sizes(hollow(tmp_path / "base", FLAN_BASE, 0.25, "F32"))
    assert (base.place_serverless(None).memory, base.place_serverless(6144).memory) == (3072, 6144)
    with pytest.raises(DeployError, match="Give --memory 3072"):
        base.place_serverless(2048)
    with pytest.raises(DeployError, match=r"does not fit 6144 MB.*ml\.g5\.xlarge would fit"):
        sizes(hollow(tmp_path / "large", LLAMA_7B, 6.7)).place_serverless(None)


def test_workers_come_from_memory_and_stop_at_full_batches(tmp_path):
    base = hollow(tmp_path, FLAN_BASE, 0.25, "F32")
    types = ("ml.c6i.large", "ml.m5.large", "ml.m5.xlarge", "ml.m5.4xlarge", "ml.g5.xlarge", "ml.g5.12xlarge")
    assert [sizes(base).place([name]).workers for name in types] == [1, 4, 13, 32, 21, 128]
    assert sizes(base, max_batch_size=4).place(["ml.m5.4xlarge"]).workers == 4
    assert sizes(base, shared_engine=False).place(["ml.m5.xlarge"]).workers == 2


@pytest.mark.parametrize(
    ("script", "copies"),
    [
        ("def predict_fn(data, model): return model.answer(data)", False),
        ("import sagegen\ndef model_fn(folder): return sagegen.load(folder, quantize='int8')", False),
        ("from sagegen import load as start\ndef model_fn(folder): return start(folder)", False),
        ("from transformers import pipeline\ndef model_fn(folder): return pipeline(model=folder)", True),
        (
            "import sagegen\ndef model_fn(at):\n if not at: raise sagegen.RequestError()\n return open(at)",
            True,
        ),
        ("from loading import model_fn", True),
        ("model_fn = lambda folder: folder", True),
    ],
)
def test_a_scripts_own_model_is_held_once_a_worker(tmp_path, script, copies):
    model = hollow(tmp_path / "model", FLAN_BASE, 0.78, "F32")
    own = sizes(model, checkpoints.put(tmp_path / "code", {"inference.py": script}))
    assert (own.place(["ml.c5.4xlarge"]).workers, own.place(["ml.g5.12xlarge"]).workers) == (
        (7, 4) if copies else (29, 128)
    )


@pytest.mark.parametrize(
    ("config", "billions", "kind", "settings", "expected", "requests"),
    [
        (LLAMA_7B, 6.7, "F16", {}, "ml.g5.xlarge", 7),  # half of the 14 that sagegen's own model has
        (LLAMA_7B, 6.7, "F32", {}, "ml.g5.xlarge", 7),  # the script is taken to load 16 bits
        (LLAMA_7B, 6.7, "F16", {"script_engine": False}, "ml.g5.xlarge", None),
        (LLAMA_7B, 9, "F16", {}, "ml.g6e.xlarge", 24),
        (LLAMA_7B, 9, "F16", {"script_engine": False}, "ml.g5.xlarge", None),
        (FLAN_BASE, 0.78, "F32", {}, "ml.m7i.xlarge", 32),  # for two copies of the weights
        (FLAN_BASE, 0.78, "F32", {"script_engine": False}, "ml.m7i.large", None),
        (UNTUNED, 0.78, "F32", {}, "ml.m7i.large", 6),  # the general runner copies nothing
        (UNTUNED | {"auto_map": {}}, 0.78, "F32", {}, "ml.m7i.large", None),
        (UNTUNED | {"vision_config": {}}, 0.78, "F32", {}, "ml.m7i.large", None),
        (UNTUNED | {"architectures": ["BertModel"]}, 0.78, "F32", {}, "ml.m7i.large", None),
        (FLAN_BASE | {"architectures": ["T5EncoderModel"]}, 0.78, "F32", {}, "ml.m7i.large", None),
    ],
)
def test_a_scripts_own_model_gets_room_for_the_engine(
    tmp_path, config, billions, kind, settings, expected, requests
):
    sizing = script_sizes(tmp_path, config, billions, kind, **settings).place()
    assert (sizing.instance_types, sizing.requests, sizing.warnings) == ([expected], requests, [])


def test_hardware_with_no_room_for_the_engine_still_takes_the_script_and_is_pointed_out(tmp_path):
    sizer = script_sizes(tmp_path / "large", FLAN_BASE, 0.78, "F32")
    (warning,) = sizer.place(["ml.m7i.large"]).warnings
    assert "will run on transformers" in warning and "ml.m7i.xlarge has room" in warning

    sizer = script_sizes(tmp_path / "base", FLAN_BASE, 0.25, "F32")
    assert (sizer.place_serverless(None).memory, sizer.place_serverless(None).warnings) == (5120, [])
    assert "--memory 5120 has room" in sizer.place_serverless(4096).warnings[0]

    sizer = script_sizes(tmp_path / "spread", LLAMA_7B, 13, "F16")
    assert "spread over several GPUs" in sizer.place(["ml.g5.12xlarge"]).warnings[0]
    assert "on one of the 4 GPUs" in sizer.place(["ml.g6e.12xlarge"]).warnings[0]

    sizer = script_sizes(tmp_path / "narrow", GPT, 1.5, "F16", container=OwnImage, device="cpu")
    assert "2.8 GB of weights" in reason(sizer.place(["ml.m7i.large"]))


def test_the_estimates_for_a_script_s_own_model_equal_what_transformers_holds(tiny_llama):
    model, footprint = AutoModelForCausalLM.from_pretrained(tiny_llama), Footprint.of(locate(tiny_llama))
    with torch.no_grad():
        cache = model.model(torch.ones(1, 2048, dtype=torch.long), use_cache=True).past_key_values
    needs = footprint.on(instances.lookup("ml.m5.large"), own_model=True)
    assert (needs.weights, needs.cache) == (
        sum(weight.nbytes for weight in model.parameters()),
        sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_pickled_checkpoint_is_counted_without_unpickling(tmp_path, dtype):
    model = AutoModelForSeq2SeqLM.from_pretrained(tiny.save(tmp_path, "t5", dtype=dtype))
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert Footprint.of(locate(tmp_path)).parameters == pytest.approx(model.num_parameters(), rel=0.03)


def test_the_hardware_table_agrees_with_ec2s():
    table = distribution("moto").locate_file("moto/ec2/resources/instance_types.json.gz")
    ec2, compared = json.loads(gzip.decompress(table.read_bytes())), 0
    for name in instances.offered(batch=False):
        if (ours := instances.lookup(name)) and (theirs := ec2.get(name.removeprefix("ml."))):
            gpus = theirs.get("GpuInfo", {"Gpus": [{"Count": 0, "MemoryInfo": {"SizeInMiB": 0}}]})["Gpus"][0]
            assert ours.gpus == gpus["Count"], name
            assert ours.vcpus == pytest.approx(theirs["VCpuInfo"]["DefaultVCpus"], rel=0.12), name
            assert 0.65 < ours.memory / (theirs["MemoryInfo"]["SizeInMiB"] << 20) < 1.07, name
            assert ours.gpu_memory == pytest.approx(
                0.95 * (gpus["MemoryInfo"]["SizeInMiB"] << 20), rel=0.05
            ), name
            assert instances.has_local_disk(name) == theirs["InstanceStorageSupported"], name
            compared += 1
    assert compared > 100
