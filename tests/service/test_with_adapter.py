"""The model that a script gets when a request's header names an adapter."""

from concurrent.futures import ThreadPoolExecutor

import sagegen
from sagegen.service.with_adapter import ServiceWithAdapter
from support import adapters


def test_every_way_to_generate_has_the_adapter_on_any_thread_and_keeps_a_script_s_overrides(
    tiny_llama, tmp_path
):
    settings = {"adapters": {"sql": str(adapters.save(tmp_path / "sql", tiny_llama))}, "kernels": "torch"}
    with sagegen.load(tiny_llama, parameters={"max_new_tokens": 6}, **settings) as model:
        expected = model.generate("Once", adapter_id="sql")
        assert expected != model.generate("Once")
        plain_generate = model.generate
        model.generate = lambda prompt: f"<{plain_generate(prompt)}>"
        bound = ServiceWithAdapter(model, "sql")

        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(bound.generate, "Once").result() == f"<{expected}>"
            assert pool.submit(lambda: "".join(bound.stream("Once"))).result() == expected
            lines = pool.submit(list, bound.answer_records([{"ask": "Once"}])).result()
        assert lines == [{"answer": expected}]
