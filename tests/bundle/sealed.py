"""Calls a bundle as its host would, where nothing but the bundle and the stock image's packages exist.

    python -S sealed.py FOLDER hooks|handler BODY...

Root may write to a read-only folder, so an audit hook stands in for the mount, and for the lack of a network.
"""

import errno
import json
import os
import runpy
import sys

folder, host, *bodies = sys.argv[1:]
attempts = []


def seal(event, arguments):
    if event == "socket.getaddrinfo" or (event == "socket.connect" and isinstance(arguments[1], tuple)):
        attempts.append(repr(arguments))
        raise OSError(errno.ENETUNREACH, "Network is unreachable")
    writes = event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
    if writes and str(arguments[0]).startswith(folder):
        raise OSError(errno.EROFS, "Read-only file system")


sys.addaudithook(seal)
sys.modules.update(dict.fromkeys(("fastapi", "prometheus_client", "starlette", "tomli_w", "uvicorn")))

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
