"""The engine's process. Its arguments are a listening socket's descriptor and a GPU; stdin has the source."""

import logging
import socket
import sys

from sagegen.service.remote.engine_process import EngineProcess

logging.basicConfig(stream=sys.stdout, format="%(message)s")  # a toolkit logs stderr as warnings
logging.getLogger("sagegen").setLevel(logging.INFO)
EngineProcess(socket.socket(fileno=int(sys.argv[1]))).run(sys.stdin.buffer.read(), int(sys.argv[2]))
