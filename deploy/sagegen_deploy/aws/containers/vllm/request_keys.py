"""The keys of a body in OpenAI's shape on vLLM, which passes over any that it does not know."""

from sagegen.errors import RequestError
from sagegen.parameters import ALIASES, Parameters
from sagegen.protocol.near_misses import near_miss
from sagegen_deploy.aws.client import Json

_SAME = (
    "temperature", "top_p", "top_k", "min_p", "seed", "repetition_penalty", "frequency_penalty",
    "presence_penalty", "stop", "skip_special_tokens", "logit_bias", "ignore_eos",
)  # fmt: skip
# vLLM's name for each of sagegen's parameters that it has.
NAMES = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "num_return_sequences": "n",
    "truncate": "truncate_prompt_tokens",
    **{name: name for name in _SAME},
}
# The keys that work there. One that is missing here still goes through, unless it looks like another.
_KNOWN = frozenset({
    *NAMES.values(), "adapter_id", "add_generation_prompt", "add_special_tokens", "allowed_token_ids",
    "bad_words", "cache_salt", "chat_template", "chat_template_kwargs", "continue_final_message", "documents",
    "echo", "include_reasoning", "include_stop_str_in_output", "length_penalty", "logprob_token_ids",
    "logprobs", "max_completion_tokens", "messages", "model", "parallel_tool_calls", "priority", "prompt",
    "prompt_embeds", "prompt_logprobs", "reasoning_effort", "repetition_detection", "request_id",
    "response_format", "return_prompt_text", "return_token_ids", "return_token_offsets",
    "return_tokens_as_token_ids", "safety_identifier", "session_id", "spaces_between_special_tokens",
    "stop_token_ids", "stream", "stream_interval", "stream_options", "structured_outputs",
    "thinking_token_budget", "tool_choice", "tools", "top_logprobs", "truncation_side", "use_beam_search",
    "user", "vllm_xargs",
})  # fmt: skip
_SAGEGENS_ALONE = {
    "parameters",
    "generate_parameters",
    "options",
    *Parameters.model_fields,
    *ALIASES,
} - _KNOWN


def check_keys(body: Json) -> None:
    """Raises RequestError for a key that its sender will expect to have an effect, and that has none."""
    for key in sorted(body.keys() - _KNOWN):
        ignored = f"{key[:60]}: vLLM would ignore it beside messages or prompt."
        if key in _SAGEGENS_ALONE:
            raise RequestError(f"{ignored} {_remedy(key)}")
        meant = near_miss(key.lower(), _KNOWN)
        if meant:
            raise RequestError(f"{ignored} Did you mean {meant!r}?")
        meant = near_miss(key.lower(), frozenset(_SAGEGENS_ALONE))
        if meant:
            raise RequestError(f"{ignored} {_remedy(meant)}")


def _remedy(key: str) -> str:
    """Returns what to send in place of one of sagegen's keys that vLLM lacks."""
    name = NAMES.get(ALIASES.get(key, key))
    if name:
        return f"Write {name}."
    return "Use vLLM's own keys, or send the prompt as inputs."
