"""Adapters that are added to a running model, and removed, answer as peft does and disturb no request."""

import gc
import json
import shutil
import threading

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

import sagegen
from sagegen.errors import AdapterError, AdapterMemoryError, ConflictError, NotFoundError, RequestError
from sagegen.kernels.torch.kernels import TorchKernels
from sagegen.kernels.triton import lora
from sagegen.kernels.triton.kernels import TritonKernels
from sagegen.models.tuned_runner import TunedRunner
from support import adapters, oracle, tiny
from support.graphs import Captures
from support.oracle import PROMPTS, Oracle
from support.rig import Rig

PROMPT = PROMPTS[3] + " so it went to the town"  # fills a block of the torch kernels
LONG = PROMPTS[2]  # and of the CPU's
FEW = {"t5": ["q", "v"], "gpt2": ["c_attn"], "gpt_neox": ["query_key_value"]}
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def families(tiny_llama, tiny_t5, tmp_path_factory):
    """For each a base, three adapters of different ranks and layers, and an oracle for all four."""
    made, root = {}, tmp_path_factory.mktemp("added")
    bases = {
        "llama": tiny_llama,
        "t5": tiny_t5,
    }
    bases |= {family: tiny.save(root / family, family) for family in ("gpt2", "gpt_neox")}
    bases["one layer"] = tiny.save(root / "one", "llama", num_hidden_layers=1)  # the interpreter is slow
    for family, base in bases.items():
        wide = {"target_modules": ["k_proj", "v_proj"] if family == "one layer" else "all-linear"}
        few = {"target_modules": FEW.get(family, ["q_proj", "v_proj"])}
        options = {"a": {"r": 2, **few}, "b": {"r": 6, **wide}, "c": {"use_rslora": True, **wide}}
        folders = {
            name: adapters.save(root / family / name, base, seed=seed, fan_in_fan_out=family == "gpt2", **own)
            for seed, (name, own) in enumerate(options.items())
        }
        judges = {name: adapters.oracle_for(folder, base) for name, folder in folders.items()}
        made[family] = base, folders, judges | {None: Oracle(base)}
    return made


def use_graphs(monkeypatch, kind):
    """Graphs replay kernels on the addresses that they were captured with, and steps overlap."""
    kernels = kind(torch.device("cpu"), torch.float32, 4, captures := Captures())
    kernels.asynchronous = True
    monkeypatch.setattr("sagegen.models.loader.make_kernels", lambda *_: kernels)
    shapes = kernels._graph_shapes
    monkeypatch.setattr(
        kernels, "_graph_shapes", lambda *step: sorted(one for one in shapes(*step) if one.rows == 4)[:1]
    )
    return captures


@pytest.mark.parametrize(
    ("family", "way", "bundled"),
    [
        ("llama", "numba", False),
        ("t5", "numba", True),
        ("llama", "torch", True),
        ("t5", "torch", False),
        pytest.param("one layer", "triton", False, marks=pytest.mark.integration),
        ("t5", "general", True),
        ("gpt2", "general", False),
        ("gpt_neox", "numba", True),  # whose outputs are rearranged
    ],
)
def test_adapters_come_and_go_between_the_steps_of_running_requests(
    family, way, bundled, families, monkeypatch
):
    base, folders, judges = families[family]
    graphs = {"torch": TorchKernels, "triton": TritonKernels}.get(way)
    captures = graphs and use_graphs(monkeypatch, graphs)
    settings = {"runner": "general" if way == "general" else "tuned"}
    prompt, ran = PROMPT if way == "triton" else LONG, []

    def start(name, tokens):
        ran.append((name, rig.add(prompt, max_new_tokens=tokens, adapter_id=name)))
        rig.step(2)

    with Rig(base, adapters={"a": str(folders["a"])} if bundled else {}, **settings) as rig:
        assert way in rig.runner.name
        start(None, 7)
        if not bundled:
            rig.adapters.add("a", folders["a"])
        start("a", 7)
        rig.adapters.add("b", folders["b"])
        start("b", 2)
        rig.step()
        rig.adapters.remove("b")
        rig.adapters.add("c", folders["c"])
        start("c", 2)  # in b's slot, with b's blocks for this very prompt still in the cache
        assert ran[-1][1].request.adapter == ran[-2][1].request.adapter
        rig.finish()
        assert max(len({span.adapter for span in spans}) for spans in rig.steps) == 3
        assert not [note for note in rig.runner.notes if "no tuned runner" not in note]
    assert not captures or captures.replayed > captures.captured + 3
    for name, handle in ran:
        judges[name].check_greedy(prompt, handle)


@pytest.mark.parametrize(("kind", "runner"), [("int8", "tuned"), ("nf4", "tuned"), ("nf4", "general")])
def test_an_adapter_is_added_to_a_quantized_base(kind, runner, tmp_path):
    base = tiny.save(tmp_path / "base", "llama", intermediate_size=128, vocab_size=49152)
    folder = adapters.save(tmp_path / "adapter", base)
    load = oracle.load_widened if runner == "tuned" else oracle.load
    judge = Oracle(base, PeftModel.from_pretrained(load(base, **oracle.bitsandbytes(kind)), folder).eval())
    with Rig(base, quantize=kind, runner=runner, kernels="torch") as rig:
        rig.adapters.add("a", folder)
        judge.check_greedy(PROMPT, rig.run(PROMPT, max_new_tokens=3, adapter_id="a"), 2e-3)


def test_a_model_pays_for_adapters_only_while_it_has_them(families, monkeypatch):
    base, folders, _ = families["llama"]
    kernels, products = TorchKernels(torch.device("cpu"), torch.float32), []
    kernels.forms = type(kernels.forms)(add_lora=lambda *arguments: products.append(arguments[2].up.nbytes))
    monkeypatch.setattr("sagegen.models.loader.make_kernels", lambda *_: kernels)

    def cost():
        products.clear()
        rig.run("Why?", max_new_tokens=1)
        return len(products), sum(products)

    with Rig(base) as rig:
        costs = [cost()]
        for name in "ab":
            rig.adapters.add(name, folders[name])
            costs.append(cost())
        for name in "ba":
            rig.adapters.remove(name)
            costs.append(cost())
    assert costs == [(0, 0), costs[1], costs[2], costs[1], (0, 0)] and (0, 0) < costs[1] < costs[2]


@pytest.fixture(scope="module")
def llama(families):
    base, folders, judges = families["llama"]
    with sagegen.load(base, adapters={"a": str(folders["a"])}) as model:
        yield model, folders, {name: judge.text(PROMPT, max_new_tokens=6) for name, judge in judges.items()}


def test_a_removed_adapter_finishes_what_was_begun_and_then_gives_up_its_slot(llama, monkeypatch):
    model, folders, texts = llama
    entered, gate, forward, numbers = threading.Event(), threading.Event(), TunedRunner.forward, []

    def held(runner, step):
        numbers.append(step.adapters[0])
        entered.set()
        return gate.wait(30) and forward(runner, step)

    model.add_adapter("x", folders["b"])
    monkeypatch.setattr(TunedRunner, "forward", held)
    # More than two batches, so the last records are not even checked before the adapter is removed.
    records, lines = [{"ask": PROMPT, "max_new_tokens": 6, "adapter_id": "x"}] * 70, []
    caller = threading.Thread(target=lambda: lines.extend(model.answer(records)))
    caller.start()
    assert entered.wait(30)
    model.remove_adapter("x")
    assert model.info.adapters == ("a",)
    with pytest.raises(RequestError, match=r"'x' is not an adapter\. The adapters are a\."):
        model.generate(PROMPT, adapter_id="x")
    gate.set()
    model.add_adapter("x", folders["c"])
    caller.join()
    assert lines == [{"answer": texts["b"]}] * 70
    assert model.generate(PROMPT, max_new_tokens=6, adapter_id="x") == texts["c"] != texts["b"]

    model.remove_adapter("x")
    model.add_adapter("y", folders["b"])
    dropped = model.answer({"ask": PROMPT, "adapter_id": "y", "stream": True})
    model.remove_adapter("y")
    del dropped
    gc.collect()
    model.add_adapter("z", folders["b"])
    assert model.generate(PROMPT, max_new_tokens=6, adapter_id="z") == texts["b"]
    assert numbers[-1] == numbers[0]
    model.remove_adapter("z")


def configured(**keys):
    def change(folder):
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | keys))

    return change


def rewritten(edit):
    return lambda folder: save_file(edit(load_file(folder / WEIGHTS)), folder / WEIGHTS)


def pickled(name):
    return lambda folder: torch.save(load_file(folder / WEIGHTS), folder / name)


FAULTS = {
    "has no adapter_config.json": shutil.rmtree,
    "not valid JSON": lambda folder: (folder / "adapter_config.json").write_text("{"),
    "cut short": lambda folder: (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9]),
    f"has no {WEIGHTS}": lambda folder: (pickled("adapter_model.bin")(folder), (folder / WEIGHTS).unlink()),
    "holds a model's pytorch_model.bin": pickled("pytorch_model.bin"),
    "is a DORA adapter": configured(use_dora=True),
    "changes its base's weights": configured(init_lora_weights="pissa"),
    "has 'megatron_config'": configured(megatron_config={"a": 1}, megatron_core="this"),
    "has 'alpha_pattern'": configured(alpha_pattern={"q_proj": 3}),
    "r must be a whole number": configured(r="6"),
    "its rank 7 matrices": configured(r=7),
    "holds no tensors": rewritten(lambda tensors: {}),
    "does not fit its base: model.layers.0": rewritten(
        lambda tensors: {name: one[:, :3].clone() for name, one in tensors.items()}
    ),
    "it changes 'model.layers.9": rewritten(
        lambda tensors: {name.replace(".1.", ".9."): one for name, one in tensors.items()}
    ),
    "is not finite": rewritten(lambda tensors: {name: one / 0 for name, one in tensors.items()}),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_bad_adapter_is_refused_with_its_cause_and_changes_nothing(cause, llama, tmp_path, monkeypatch):
    model, folders, texts = llama
    FAULTS[cause](shutil.copytree(folders["b"], tmp_path / "bad"))
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("a pickle was opened"))
    with pytest.raises(AdapterError, match=cause):
        model.add_adapter("bad", tmp_path / "bad")
    assert model.info.adapters == ("a",)
    assert model.generate(PROMPT, max_new_tokens=6, adapter_id="a") == texts["a"]


def test_names_that_are_taken_unknown_or_unfit_are_refused(llama):
    model, folders, _ = llama
    with pytest.raises(ConflictError, match="'a' is served already"):
        model.add_adapter("a", folders["b"])
    with pytest.raises(ConflictError, match="'a' came with the model"):
        model.remove_adapter("a")
    with pytest.raises(NotFoundError, match="'b' is not an adapter"):
        model.remove_adapter("b")
    with pytest.raises(AdapterError, match=r"up to 255 letters.*'b\\n'"):
        model.add_adapter("b\n", folders["b"])


def test_an_adapter_that_is_the_model_s_own_but_not_merged_stays_the_default(families):
    _, folders, judges = families["llama"]
    with Rig(folders["a"], adapters={"b": str(folders["b"])}) as rig:
        rig.adapters.add("c", folders["c"])
        for name, judge in ((None, "a"), ("b", "b"), ("c", "c")):
            judges[judge].check_greedy(PROMPT, rig.run(PROMPT, max_new_tokens=2, adapter_id=name))


def test_a_base_with_a_merged_adapter_is_refused_by_name(families):
    _, folders, _ = families["llama"]
    with Rig(folders["a"]) as rig, pytest.raises(AdapterError, match=f"{folders['a']} is merged into"):
        rig.adapters.add("b", folders["b"])


@pytest.mark.parametrize("runner", ["tuned", "general"])
def test_an_adapter_with_no_room_is_refused_until_another_has_gone(runner, families):
    base, folders, judges = families["llama"]
    size = (folders["b"] / WEIGHTS).stat().st_size
    with Rig(base, runner=runner) as rig:
        rig.runner.adapter_room = size * (2 if runner == "tuned" else 1)  # the base has a slot too
        rig.adapters.add("b", folders["b"])
        with pytest.raises(AdapterMemoryError, match=r"would need .* MB .*adapter_memory"):
            rig.adapters.add("c", folders["c"])
        rig.adapters.remove("b")
        rig.adapters.add("c", folders["c"])
        judges["c"].check_greedy(PROMPT, rig.run(PROMPT, max_new_tokens=2, adapter_id="c"))


def test_memory_that_runs_out_halfway_leaves_the_other_adapters_as_they_were(families, monkeypatch):
    def set_updates(kernels, matrix, updates):
        if next(failures, False):
            raise torch.OutOfMemoryError
        right(kernels, matrix, updates)

    base, folders, judges = families["llama"]
    use_graphs(monkeypatch, TorchKernels)
    with Rig(base, adapters={"a": str(folders["a"])}) as rig:
        handle = rig.add(PROMPT, max_new_tokens=5, adapter_id="a")
        rig.step(2)
        right, failures = TorchKernels.set_updates, iter([False] * 3 + [True])
        monkeypatch.setattr(TorchKernels, "set_updates", set_updates)
        with pytest.raises(AdapterMemoryError, match="memory ran out"):
            rig.adapters.add("b", folders["b"])
        rig.finish()
    judges["a"].check_greedy(PROMPT, handle)


def test_triton_s_lora_is_checked_when_the_first_adapter_comes(families, monkeypatch):
    base, folders, judges = families["one layer"]
    monkeypatch.setattr(lora, "add_lora", lambda *arguments: None)
    kernels = TritonKernels(torch.device("cpu"), torch.float32)
    monkeypatch.setattr("sagegen.models.loader.make_kernels", lambda *_: kernels)
    with sagegen.load(base) as model:
        assert model.info.notes == ()
        model.add_adapter("a", folders["a"])
        assert model.info.notes == ("torch stands in for Triton's add_lora: its results differ",)
        assert model.generate("Why?", max_new_tokens=1, adapter_id="a") == judges["a"].text(
            "Why?", max_new_tokens=1
        )
