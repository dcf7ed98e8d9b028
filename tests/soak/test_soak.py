"""100,000 mixed requests with faults, or SOAK_REQUESTS: 9 in 10 to the server, the rest to the toolkit."""

import os
import re
import shutil
import time
from pathlib import Path

import httpx
import psutil
import pytest

import support
from support import adapters
from support.server import running_server, wait_for
from support.toolkit import engine_prelude, running_toolkit, unpacked_bundle
from support.toolkit_traffic import Traffic

pytestmark = [pytest.mark.soak, pytest.mark.timeout(7200)]

TENTH = int(os.environ.get("SOAK_REQUESTS", 100_000)) // 10
WAVE = min(TENTH // 10, 250)
CASES = 150
GROWTH = 0.05
# A cache's pages are touched as they are first used, so it is small enough for the warm-up to use them all.
SMALL_CACHE = {"SAGEGEN_CACHE_MEMORY": "4MB"}
# With these, stalled connections both run out of time and use up the descriptors.
OPEN_FILES = 128
SERVER_SCRIPT = """
import toolkit_faults
from sagegen.server import limits

limits.CLIENT_SECONDS = limits.KEEP_ALIVE_SECONDS = 30
"""


@pytest.fixture
def code(tmp_path):
    (folder := tmp_path / "code").mkdir()
    shutil.copy(Path(support.__file__).with_name("toolkit_faults.py"), folder)
    shutil.copy(support.ROOT / "code/inference.py", folder)
    return folder


@pytest.fixture
def client():
    # No connection is kept: a server may close an idle one just as a request is sent on it.
    # It takes the header: told to keep none idle, httpx may close one that another thread has just taken.
    with httpx.Client(timeout=300, headers={"connection": "close"}) as client:
        yield client


def waves(traffic, count, calm):
    """Every fourth has more clients than the batch and the queue have places."""
    for number in range(count // WAVE):
        traffic.send(WAVE, 4 * calm if number % 4 == 1 else calm)


def resident(processes):
    return sum(process.memory_info().rss for process in processes)


def conclude(title, traffic, count, log, started, memory):
    crowded = log.count("A crowded step was failed.")
    print(f"\n{title}: {sum(traffic.ended.values()):,} requests in {time.monotonic() - started:.0f} s")
    print(f"  ended as they should: {dict(traffic.ended.most_common())}")
    print(f"  attempts sent again: {dict(traffic.retried)}; crowded steps failed unnoticed: {crowded}")
    for name, (warm, last) in memory.items():
        print(
            f"  {name}: {warm / 1e6:.1f} MB when warm, {last / 1e6:.1f} MB at the end, {last / warm - 1:+.1%}"
        )
    for link in traffic.stalled:
        link.close()
    assert sum(traffic.ended.values()) == count
    assert traffic.retried["overloaded"] and crowded
    assert all(last < warm * (1 + GROWTH) for warm, last in memory.values())


def test_the_server(tiny_llama, code, client, tmp_path):
    (code / "inference.py").write_text(SERVER_SCRIPT)
    env = SMALL_CACHE | {"SAGEGEN_MAX_BATCH_SIZE": "8", "SAGEGEN_MAX_QUEUE": "8"}
    with running_server(tiny_llama, env=env, code=code, open_files=(OPEN_FILES, OPEN_FILES)) as url:
        # A server that has had an adapter refuses a model's name that it does not know.
        adapter = {"name": "sql", "src": str(adapters.save(tmp_path / "sql", tiny_llama))}
        client.post(f"{url}/adapters", json=adapter).raise_for_status()
        client.delete(f"{url}/adapters/sql").raise_for_status()
        server, traffic, started = [psutil.Process(url.process.pid)], Traffic(url, client), time.monotonic()
        traffic.run_alone(CASES)
        waves(traffic, TENTH, calm=8)
        warm = resident(server)
        waves(traffic, 8 * TENTH, calm=8)

        def held():
            gauges = r"^sagegen_(?:requests_in_flight|queue_size|batch_size|cache_blocks_used) (\S+)"
            return list(map(float, re.findall(gauges, client.get(f"{url}/metrics").text, re.M)))

        wait_for(lambda: held() == [0] * 4)
        wait_for(lambda: [each.status for each in server[0].net_connections("tcp")] == [psutil.CONN_LISTEN])
        assert client.get(f"{url}/ping").status_code == 200
        conclude(
            "sagegen serve, Llama",
            traffic,
            9 * TENTH,
            url.log(),
            started,
            {"server": (warm, resident(server))},
        )


def test_the_toolkit_with_a_killed_engine(tiny_t5, code, client, tmp_path):
    model_dir = unpacked_bundle(tiny_t5, tmp_path, code=engine_prelude(code, "import toolkit_faults"))
    env = SMALL_CACHE | {
        "SAGEGEN_MAX_BATCH_SIZE": "4",
        "SAGEGEN_MAX_QUEUE": "2",
        "SAGEGEN_UNKNOWN_MODELS": "refuse",
    }
    with running_toolkit("generic", model_dir, workers=8, env=env) as toolkit:
        workers, traffic, started = toolkit.workers(), Traffic(toolkit.url, client), time.monotonic()
        traffic.run_alone(CASES)
        traffic.engine_may_die = True
        for _ in range(3):
            [engine] = toolkit.engines()
            traffic.send(WAVE, clients=8, midway=engine.kill)
        traffic.engine_may_die = False
        waves(traffic, TENTH // 2 - 3 * WAVE, calm=4)
        groups = {"workers": workers, "engine": toolkit.engines()}
        warm = {name: resident(group) for name, group in groups.items()}
        waves(traffic, TENTH // 2, calm=4)

        memory = {name: (warm[name], resident(group)) for name, group in groups.items()}
        conclude("the generic toolkit, T5", traffic, TENTH, toolkit.log(), started, memory)
        assert traffic.retried["engine killed"] >= 3
        assert {"workers": toolkit.workers(), "engine": toolkit.engines()} == groups
        assert len(groups["engine"]) == 1
