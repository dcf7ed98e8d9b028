"""The engine's process. It gets a listening socket's descriptor as its argument and its order on stdin."""

import logging
import socket
import sys

from sagegen.service.remote.host import Host
from sagegen.service.remote.launch import ORDERS

logging.basicConfig(stream=sys.stdout, format="%(message)s")  # a toolkit logs stderr as warnings
logging.getLogger("sagegen").setLevel(logging.INFO)
Host(socket.socket(fileno=int(sys.argv[1]))).run(ORDERS.validate_json(sys.stdin.buffer.read()))
