"""What the server allows a connection. `sagegen.protocol.limits` has what a request may hold."""

import sys
from contextlib import suppress

CLIENT_SECONDS: float = 60  # for a head to arrive, for a body to arrive, and for a client to read on
KEEP_ALIVE_SECONDS = 120  # longer than a load balancer's, which would otherwise reuse a closed connection
MAX_HEAD_BYTES = 64 << 10
MAX_HEADERS = 256  # each costs far more memory than its text
MAX_PIPELINED = 64  # requests on one connection that have no answer yet
MAX_UNSENT_BYTES = 256 << 20  # of all responses together; past it, a client has HURRIED_SECONDS to read on
HURRIED_SECONDS = 2
SPARE_CONNECTIONS = 1024  # beside two for each place in the queue


def make_room_for_connections(max_queue: int) -> int:
    """Raises the process's limit on open files as far as needed or allowed. Returns the most connections.

    A quarter of the descriptors is left to the model, its drivers and the script.
    """
    if sys.platform == "win32":
        return 500  # its select() takes 512 sockets
    import resource

    wanted = SPARE_CONNECTIONS + 2 * max_queue
    needed = wanted * 4 // 3 + 1
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return wanted
    if hard != resource.RLIM_INFINITY:
        needed = min(needed, hard)
    with suppress(ValueError, OSError):  # a sandbox may refuse
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
        soft = needed
    return soft * 3 // 4
