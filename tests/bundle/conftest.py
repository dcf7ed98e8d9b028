import pytest

from support.hub import running_hub


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    with running_hub(monkeypatch, tmp_path_factory.mktemp("cache")) as running:
        yield running
