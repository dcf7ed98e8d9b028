"""Only a toolkit's worker loads `sagegen.toolkit`."""

import os
import subprocess
import sys

from support import ROOT

EVERY_HOST = """
import os, runpy, sys, threading, time, socket
import httpx
import sagegen
from sagegen.server import serve
from sagegen_deploy.cli import app

model, handler = sys.argv[1:]
body = {"inputs": "Hi"}
with sagegen.load(model) as service:
    service.generate("Hi")
assert runpy.run_path(handler)["EndpointHandler"](model)(body)[0]["generated_text"]
app(["generate", model, "Hi"], standalone_mode=False)

with socket.create_server(("127.0.0.1", 0)) as probe:
    port = probe.getsockname()[1]
server = threading.Thread(target=serve, args=[model], kwargs={"port": port, "stock_image": True}, daemon=True)
server.start()
client = httpx.Client(base_url=f"http://127.0.0.1:{port}", transport=httpx.HTTPTransport(retries=12))
while client.get("/ping").status_code != 200:
    time.sleep(0.05)
for stream in (False, True):
    client.post("/invocations", json=body | {"stream": stream}).raise_for_status()

loaded = [name for name in sys.modules if name.startswith("sagegen.toolkit")]
os.write(2, f"loaded: {loaded}\\n".encode())  # in one write, which the server's log cannot split
os._exit(0)
"""


def test_no_host_of_sagegen_s_own_imports_the_toolkit_s_machinery(tiny_llama):
    variables = {"SAGEGEN_KERNELS": "torch", "SAGEGEN_PARAMETERS_MAX_NEW_TOKENS": "2"}
    variables["SAGEMAKER_MODEL_SERVER_WORKERS"] = "4"  # under which a toolkit's worker would share an engine
    command = [sys.executable, "-c", EVERY_HOST, tiny_llama, ROOT / "code/handler.py"]
    run = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert "loaded: []\n" in run.stderr, run.stderr
