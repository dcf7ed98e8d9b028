"""The share of the time in which a GPU runs a kernel, as its driver counts it for all processes."""

import ctypes
import statistics
import threading

import torch

SETTLING_SECONDS = 1  # a reading is of the driver's last period, which is up to a second long
SECONDS_BETWEEN_READINGS = 0.1


def utilization_reader(device):
    """Returns a function that gives the share now. It is nvidia-smi's GPU-Util, from the driver's library."""
    nvml = ctypes.CDLL("libnvidia-ml.so.1")

    def call(name, *arguments):
        if status := getattr(nvml, name)(*arguments):
            raise OSError(f"{name} returned {status}")

    def read():
        percents = (ctypes.c_uint * 2)()  # of the processors, and of the memory
        call("nvmlDeviceGetUtilizationRates", card, percents)
        return percents[0] / 100

    card = ctypes.c_void_p()
    uuid = torch.cuda.get_device_properties(device).uuid  # torch may number the cards in another order
    call("nvmlInit_v2")
    call("nvmlDeviceGetHandleByUUID", f"GPU-{uuid}".encode(), ctypes.byref(card))
    read()  # a slice of a card has no such figure
    return read


class BusyMeter:
    """Takes readings on a thread for as long as it is entered. With None for `read`, it takes none."""

    def __init__(self, read):
        self._read = read
        self._readings = []
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._take_readings)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._stopped.set()
        self._thread.join()

    def share(self):
        """The mean of the readings, or None if there are none."""
        return statistics.mean(self._readings) if self._readings else None

    def _take_readings(self):
        self._stopped.wait(SETTLING_SECONDS)
        while self._read and not self._stopped.wait(SECONDS_BETWEEN_READINGS):
            self._readings.append(self._read())
