"""The peak memory of some code, in a process of its own."""

import subprocess
import sys

import pytest

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's record of peak memory")
# Not ru_maxrss, which begins at the peak of the process that started this one.
REPORT = """
import atexit
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
"""


def peak_bytes(code, *arguments):
    ended = subprocess.run([sys.executable, "-c", REPORT + code, *arguments], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    peak = int(ended.stdout.split()[-1]) * 1024
    print(f"peak {peak / 1e9:.2f} GB")
    return peak
