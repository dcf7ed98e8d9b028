import pytest

import sagegen


@pytest.fixture(scope="package")
def llama(tiny_llama):
    with sagegen.load(tiny_llama, parameters={"max_new_tokens": 6}, max_batch_size=8) as model:
        yield model
