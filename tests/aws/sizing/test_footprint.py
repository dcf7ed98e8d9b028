"""What vLLM needs for a model whose heads share their keys and values."""

from collections import Counter

from sagegen.models.facts import ModelFacts
from sagegen.settings import Settings
from sagegen_deploy.aws.sizing import instances
from sagegen_deploy.aws.sizing.footprint import Footprint

# As transformers 4 saves it. Its attention has one KV head of 64, whatever num_kv_heads says.
FALCON_7B = {
    "model_type": "falcon", "hidden_size": 4544, "num_hidden_layers": 32, "num_attention_heads": 71,
    "num_kv_heads": 71, "multi_query": True, "new_decoder_architecture": False,
}  # fmt: skip
FALCON_40B = FALCON_7B | {
    "hidden_size": 8192, "num_hidden_layers": 60, "num_attention_heads": 128, "num_kv_heads": 8,
    "new_decoder_architecture": True,
}  # fmt: skip


def token_bytes(config, degree):
    footprint = Footprint(Settings(), ModelFacts(config, Counter(BF16=10**9)))
    return footprint.on_vllm(instances.lookup("ml.g5.48xlarge"), degree).token


def degree_on_eight_gpus(config):
    return Footprint(Settings(), ModelFacts(config, Counter())).tensor_parallel_degree(8)


def test_each_gpu_holds_a_copy_of_falcon_7b_s_one_kv_head():
    one_head = 32 * 2 * 64 * 2  # layers, keys and values, the head's size, and bytes
    assert token_bytes(FALCON_7B, 1) == one_head
    assert token_bytes(FALCON_7B, 4) == 4 * one_head
    assert degree_on_eight_gpus(FALCON_7B) == 1  # 71 is prime


def test_falcon_40b_s_eight_kv_heads_are_shared_out_with_no_copy():
    assert degree_on_eight_gpus(FALCON_40B) == 8
    assert token_bytes(FALCON_40B, 8) == token_bytes(FALCON_40B, 1) == 60 * 2 * 8 * 64 * 2
