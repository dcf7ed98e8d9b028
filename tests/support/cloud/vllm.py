"""AWS's vLLM container, as its source and manual describe it, with transformers and peft doing the work.

Like the real one it takes flags from SM_VLLM_ variables, knows only OpenAI's shapes, passes over unknown
keys, and answers 16 sampled tokens unless it is told otherwise. It does not split anything over GPUs.
"""

import argparse
import contextlib
import json
import threading
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoTokenizer
from werkzeug import Request, Response
from werkzeug.serving import make_server

from support import oracle
from support.server import Url

_ADAPTER = "X-Amzn-SageMaker-Adapter-Identifier"


def arguments(variables):
    """Raises SystemExit for a flag or a value that vLLM does not take."""
    parser, words = argparse.ArgumentParser(allow_abbrev=False), []
    for flag in ("model", "tokenizer"):
        parser.add_argument(f"--{flag}")
    for flag in (
        "tensor-parallel-size",
        "max-num-seqs",
        "max-num-batched-tokens",
        "max-model-len",
        "max-loras",
    ):
        parser.add_argument(f"--{flag}", type=int)
    for flag in ("trust-remote-code", "no-enable-prefix-caching", "enforce-eager", "enable-lora"):
        parser.add_argument(f"--{flag}", action="store_true")
    for flag in ("served-model-name", "lora-modules"):
        parser.add_argument(f"--{flag}", nargs="+", default=[])
    parser.add_argument("--kv-cache-memory-bytes", type=int)
    parser.add_argument("--hf-overrides", type=json.loads)
    parser.add_argument("--dtype", choices=["auto", "float16", "bfloat16", "float32"])
    parser.add_argument(
        "--max-lora-rank", type=int, choices=[1, 8, 16, 32, 64, 128, 256, 320, 512], default=16
    )
    for name, value in variables.items():
        if name.startswith("SM_VLLM_") and value != "false":
            words.append("--" + name.removeprefix("SM_VLLM_").lower().replace("_", "-"))
            words += [] if value == "true" else json.loads(value) if value.startswith("[") else [value]
    return parser.parse_args(words)


class Refused(Exception):
    pass


class Server:
    def __init__(self, folder, variables):
        self.flags = flags = arguments(variables)
        self.folder, self.adapters = folder, {}
        self.takes_adapters = variables.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING") == "true"
        self.model = oracle.load(self._local(flags.model))
        self.tokenizer = AutoTokenizer.from_pretrained(self._local(flags.tokenizer or flags.model))
        assert self.model.config.num_attention_heads % flags.tensor_parallel_size == 0, "heads must divide"
        for module in flags.lora_modules:
            name, path = module.split("=")
            self._load(name, self._local(path))

    def _local(self, path):
        return self.folder / Path(path).relative_to("/opt/ml/model")

    def _load(self, name, path):
        rank = json.loads(Path(path, "adapter_config.json").read_text())["r"]
        assert self.flags.enable_lora and rank <= self.flags.max_lora_rank, (
            "LoRA is off, or its rank too high"
        )
        self.adapters[name] = PeftModel.from_pretrained(
            oracle.load(self._local(self.flags.model)), path
        ).eval()

    @Request.application
    def __call__(self, request):
        try:
            if request.path == "/invocations":
                header = {"model": request.headers[_ADAPTER]} if _ADAPTER in request.headers else {}
                return self._complete(request.json | header)
            if not self.takes_adapters:
                raise Refused(404, "Not Found")
            if request.method == "DELETE":
                del self.adapters[request.path.removeprefix("/adapters/")]
            else:
                self._load(request.json["name"], request.json["src"])
            return Response()
        except Refused as refusal:
            status, message = refusal.args
            kind = "NotFoundError" if status == 404 else "BadRequestError"
            error = {"message": message, "type": kind, "param": None, "code": status}
            return Response(json.dumps({"error": error}), status, content_type="application/json")

    def _complete(self, body):
        name, chat = body.get("model"), "messages" in body
        if not chat and "prompt" not in body:
            raise Refused(400, "Cannot find suitable handler for request. Expected one of: [...]")
        if name and name not in (*self.flags.served_model_name, *self.adapters):
            raise Refused(404, f"The model `{name}` does not exist.")
        if chat:
            ending = {
                key: body[key] for key in ("add_generation_prompt", "continue_final_message") if key in body
            }
            options = {"add_generation_prompt": True, "tokenize": False} | ending
            prompts = [self.tokenizer.apply_chat_template(body["messages"], **options)]
        else:
            prompts = body["prompt"] if isinstance(body["prompt"], list) else [body["prompt"]]
        model = self.adapters.get(name, self.model)
        rows = [self._generate(model, prompt, body) for prompt in prompts for _ in range(body.get("n", 1))]
        if body.get("stream"):
            return Response(self._events(rows, chat, body), content_type="text/event-stream")
        texts = [self._text(row, body) for row in rows]
        choices = [
            {
                "index": index,
                "finish_reason": self._reason(rows[index], body),
                **({"message": {"role": "assistant", "content": text}} if chat else {"text": text}),
            }
            for index, text in enumerate(texts)
        ]
        return Response(json.dumps({"model": name, "choices": choices}), content_type="application/json")

    def _generate(self, model, prompt, body):
        tokens = self.tokenizer(prompt, return_tensors="pt").input_ids[
            :, -body.get("truncate_prompt_tokens", 0) :
        ]
        window = self.model.config.max_position_embeddings
        room = (self.flags.max_model_len or window) - tokens.shape[1]
        most = body.get("max_tokens", room if "messages" in body else 16)
        if tokens.shape[1] + most > (self.flags.max_model_len or window):
            raise Refused(400, f"This model's maximum context length is {window} tokens.")
        temperature = body.get("temperature", 1.0)
        rows = model.generate(
            input_ids=tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=most,
            repetition_penalty=body.get("repetition_penalty", 1.0),
            **(
                {"do_sample": True, "temperature": float(temperature), "top_k": body.get("top_k", 0)}
                if temperature
                else {}
            ),
        )
        return rows[0, tokens.shape[1] :].tolist()

    def _text(self, tokens, body):
        text = self.tokenizer.decode(tokens, skip_special_tokens=True)
        return text[: min((text.index(stop) for stop in body.get("stop", []) if stop in text), default=None)]

    def _reason(self, tokens, body):
        stopped = self._text(tokens, body) != self._text(tokens, {})
        return "stop" if stopped or tokens[-1] == self.tokenizer.eos_token_id else "length"

    def _events(self, rows, chat, body):
        """The sequences take turns, and a chat's first event has only the role."""
        choices, sent = [{"index": 0, "delta": {"role": "assistant", "content": ""}}] * chat, [""] * len(rows)
        for count in range(1, max(map(len, rows)) + 1):
            for index, row in ((index, row) for index, row in enumerate(rows) if count <= len(row)):
                text, last = self._text(row[:count], body), count == len(row)
                text = text if last else text.rstrip("\ufffd")
                new, sent[index] = text[len(sent[index]) :], text
                choices.append(
                    {"index": index, "finish_reason": self._reason(row, body) if last else None}
                    | ({"delta": {"content": new}} if chat else {"text": new})
                    | {"token_ids": [row[count - 1]] if body.get("return_token_ids") else None}
                )
        yield from (f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices)
        yield "data: [DONE]\n\n"


@contextlib.contextmanager
def container(folder, variables):
    server = make_server("127.0.0.1", 0, Server(folder, variables), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = Url(f"http://127.0.0.1:{server.port}")
    url.log_file = folder.parent / "vllm.log"
    url.log_file.write_text("Application startup complete.\n")
    try:
        yield url
    finally:
        server.shutdown()
