"""What deploy believes about a script's model_fn is either announced, or checked by the container."""

import pytest

from sagegen_deploy.bundle import plan
from sagegen_deploy.bundle.sharing import holds_a_copy_a_worker, sharing_check
from support import ROOT
from support.checkpoints import model, put

STOCK = (ROOT / "code/inference.py").read_text()
HIDDEN = "import sagegen\nmodel_fn = getattr(sagegen, 'load')"


@pytest.mark.parametrize(
    ("script", "settings", "outcome"),
    [
        (STOCK, {}, "certain"),
        ("def predict_fn(data, model): return model.answer(data)", {}, "certain"),
        (STOCK + "# edited", {}, "checked"),
        ("import sagegen as sg\n\ndef model_fn(at): return sg.load(at)", {}, "checked"),
        ("from sagegen import (\n    Service,\n    load,\n)\nmodel_fn = load", {}, "checked"),
        ({"start.py": "import sagegen\ndef start(at): return sagegen.load(at)"}, {}, "checked"),
        (STOCK.replace("hooks.model_fn(model_dir)", "open(model_dir)"), {}, "announced"),
        ("import json, sagegen\ndef model_fn(at): return json.load(at)  # no sagegen.load", {}, "announced"),
        (HIDDEN, {}, "announced"),
        (HIDDEN, {"shared_engine": True}, "checked"),
        (STOCK + "# edited", {"shared_engine": False}, "copies"),
    ],
    ids=range(11),
)
def test_no_belief_is_silent(tmp_path, caplog, script, settings, outcome):
    if isinstance(script, dict):
        files = script | {"inference.py": "from start import start\ndef model_fn(at): return start(at)"}
    else:
        files = {"inference.py": script}
    bundle = plan(model(tmp_path / "model"), overrides=settings, code=put(tmp_path / "code", files))
    assert holds_a_copy_a_worker(bundle) == (outcome in ("announced", "copies"))
    assert ("--set shared_engine=true" in caplog.text) == (outcome == "announced")
    assert bool(sharing_check(bundle)) == (outcome == "checked")
