import subprocess
import sys

LATE_SIGNAL = """
import signal, time
from sagegen.hooks.main_thread import MainThread

signals = []
signal.signal(signal.SIGALRM, lambda number, frame: (time.sleep(0.3), signals.append(number)))
signal.setitimer(signal.ITIMER_REAL, 0.05)
MainThread().work_while(lambda: not signals)
print("stopped")
"""


def test_the_main_thread_stops_after_a_signal_that_outlasts_its_wait():
    run = subprocess.run([sys.executable, "-c", LATE_SIGNAL], capture_output=True, text=True, timeout=60)
    assert run.stdout == "stopped\n", run.stderr
