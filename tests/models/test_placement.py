import pytest
import torch

from sagegen.errors import LoadError, SettingsError
from sagegen.models import placement
from sagegen.models.placement import Machine, Placement, cache_blocks, place
from sagegen.models.sizes import cache_numbers
from sagegen.settings import Settings

GB = 10**9
ONE_GPU, FOUR_GPUS = Machine(64 * GB, (24 * GB,)), Machine(64 * GB, (24 * GB,) * 4)


def placed(machine, billions, gpu_id=None, wide=0, **settings):
    return place(Settings(**settings), machine, gpu_id, billions * GB, 2 * billions * GB, wide)


def test_auto_takes_the_toolkit_s_gpu_in_bfloat16_or_else_the_cpu_in_float32():
    assert placed(FOUR_GPUS, 7, gpu_id=2) == Placement(torch.device("cuda:2"), torch.bfloat16)
    assert placed(Machine(64 * GB), 7) == Placement(torch.device("cpu"), torch.float32)
    assert placed(FOUR_GPUS, 7, device="cpu").device.type == "cpu"


def test_a_gpu_without_bfloat16_gets_float16_unless_all_of_the_model_overflows_it():
    old = Machine(64 * GB, (16 * GB,), gpu_has_bfloat16=False)
    assert [placed(old, 1, wide=wide).dtype for wide in (0, GB // 6, GB)] == [torch.float16] * 2 + [
        torch.float32
    ]
    with pytest.raises(LoadError, match=r"need 16\.0 GB"):
        placed(old, 7, wide=GB)
    with pytest.raises(LoadError, match=r"need 17\.7 GB"):
        placed(old, 13, wide=3 * GB, quantize="nf4")


def test_a_model_too_large_for_one_gpu_is_spread_unless_one_was_named():
    assert placed(FOUR_GPUS, 13).spread
    assert not placed(FOUR_GPUS, 13, quantize="nf4").spread
    with pytest.raises(LoadError):
        placed(FOUR_GPUS, 13, device="cuda:1")


def test_mpt_7b_is_spread_for_the_cache_of_a_long_window():
    def spread(window, **settings):
        cache = 3 * cache_numbers({"d_model": 4096, "n_heads": 32, "n_layers": 32}, window)
        return place(Settings(**settings), FOUR_GPUS, None, 7 * GB, 14 * GB, 0, cache).spread

    assert (spread(2048), spread(32_000), spread(32_000, cache_memory="4GB")) == (False, True, False)


def test_a_model_that_cannot_fit_gives_the_sizes_and_what_would():
    with pytest.raises(
        LoadError, match=r'need 26.0 GB, but 22.9 GB of GPU memory .* "int8" \(13.9 GB\) or .*"nf4"'
    ):
        placed(ONE_GPU, 13)
    with pytest.raises(LoadError, match=r"Use a machine with more memory"):
        placed(Machine(4 * GB), 13)
    with pytest.raises(SettingsError, match=r"sees 0 GPUs here\. torch \S+ says: .*(CUDA|NVIDIA)"):
        placed(Machine(4 * GB), 1, device="cuda")


def test_the_cache_takes_what_a_full_batch_needs_within_the_free_memory():
    assert cache_blocks(Settings(max_batch_size=4), 100 * GB, 1000, 16, 32_000) * 16 == 32_000 + 8 * 16
    assert cache_blocks(Settings(), 1_000_000, 1000, 16, 2048) == 600
    assert cache_blocks(Settings(), 1_000_000, 1000, 16, 32_000) == 900  # one window may take more
    assert cache_blocks(Settings(cache_memory="9KB"), 10_000, 1000, 16, 32_000) == 9
    with pytest.raises(LoadError, match=r"cache_memory is 2\.0 GB, but the weights leave 1\.0 GB"):
        cache_blocks(Settings(cache_memory="2GB"), GB, 1000, 16, 32_000)


def test_a_container_s_limits_bound_threads_and_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(placement, "_CGROUP", tmp_path)
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    (tmp_path / "memory.max").write_text(f"{GB}\n")
    assert placement.default_threads() == 1
    assert placement.free_memory(torch.device("cpu")) < GB
