"""The engine's process. Its arguments are a listening socket's descriptor and a GPU; stdin has the source."""

import logging
import socket
import sys

from sagegen.toolkit.shared_engine.engine_process import EngineProcess

logging.basicConfig(stream=sys.stdout, format="%(message)s")  # a toolkit logs stderr as warnings
logging.getLogger("sagegen").setLevel(logging.INFO)
listener = socket.socket(fileno=int(sys.argv[1]))
EngineProcess(listener).run(source_json=sys.stdin.buffer.read(), gpu_id=int(sys.argv[2]))
