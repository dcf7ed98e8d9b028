"""Calls a bundle as its host would, where nothing but the bundle and the stock image's packages exist.

python -S sealed.py FOLDER hooks|handler BODY...
"""

import importlib
import json
import os
import runpy
import sys
from pathlib import Path

folder, host, *bodies = sys.argv[1:]
os.environ["SEALED"] = folder
sys.path.insert(0, str(Path(__file__).with_name("seal")))  # where the process that compiles finds it too
attempts = importlib.import_module("sitecustomize").attempts
sys.modules.update(
    dict.fromkeys(("fastapi", "httptools", "prometheus_client", "starlette", "tomli_w", "uvicorn"))
)

if host == "hooks":
    sys.path.insert(0, f"{folder}/code")
    from inference import input_fn, model_fn, output_fn, predict_fn

    model = model_fn(folder)
    kind = "application/json"
    results = [json.loads(output_fn(predict_fn(input_fn(body, kind), model), kind)) for body in bodies]
else:
    handler = runpy.run_path(f"{folder}/handler.py")["EndpointHandler"](folder)
    results = [handler(json.loads(body)) for body in bodies]

assert sys.modules["sagegen"].__file__.startswith(folder), sys.modules["sagegen"].__file__
assert not attempts, f"it tried the network: {attempts}"
print(json.dumps(results))
