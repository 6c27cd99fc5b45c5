"""Starting Ray or joining it, and sharing its processors among workers."""

from __future__ import annotations

import ipaddress
import logging
import math
import socket
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import torch

from mechplan.core.errors import InputError, brief, require
from mechplan.core.runtime import Runtime
from mechplan.engine.models import patches

CONNECT_SECONDS = 10


class Cluster(NamedTuple):
    """Ray, and what each of `workers` gets of it. `local` says that all of it is on this machine."""

    ray: Any
    local: bool
    workers: int
    cpus: int
    gpus: float
    threads: int


@contextmanager
def connected(runtime: Runtime, gpus_each: int) -> Iterator[Cluster]:
    """`gpus_each` is how many GPUs the model lies on here. A Ray that the caller started is used, and left running."""
    ray = require("ray", "ray")
    local, ours = runtime.ray is None, not ray.is_initialized()
    with _environment(runtime.ray):
        if ours and runtime.ray is None:
            _start(ray, runtime.workers, torch.cuda.device_count() if gpus_each else 0)
        elif ours and runtime.ray is not None:
            _join(ray, runtime.ray)
    try:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        workers, cpus, gpus = shares(nodes, runtime.workers, gpus_each)
        threads = max(1, torch.get_num_threads() // workers) if local and ours else max(1, cpus)
        yield Cluster(ray, local and ours, workers, cpus, gpus, threads)
    finally:
        if ours:
            ray.shutdown()


def shares(nodes: list[dict[str, float]], workers: int, gpus_each: int) -> tuple[int, int, float]:
    """The number of workers, and each one's CPUs and GPUs. By default, a worker for each GPU, or else for each node."""
    span = max(1, gpus_each)
    if with_gpus := [node for node in nodes if node.get("GPU", 0) >= span]:
        room = sum(int(node["GPU"] // span) for node in with_gpus)
        workers = workers or room
        if workers > room and span > 1:
            raise InputError(f"The model lies on {span} GPUs, so Ray has room for {room} worker(s): found {workers}.")
        crowd = math.ceil(workers / room)
        cpus = min(int(node.get("CPU", 0) // (node["GPU"] // span * crowd)) for node in with_gpus)
        return workers, cpus, span if crowd == 1 else math.floor(1000 / crowd) / 1000
    sizes = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    if not sizes or workers > sum(sizes):
        raise InputError(f"Ray has {sum(sizes)} CPU(s) for {workers or 1} worker(s). Add nodes, or ask for fewer.")
    workers = workers or len(sizes)
    return workers, max(n for n in range(1, max(sizes) + 1) if sum(size // n for size in sizes) >= workers), 0


@contextmanager
def _environment(address: str | None) -> Iterator[None]:
    """Ray's processes inherit these settings, and the caller's environment is left as it was."""
    loopback = address is None or _is_loopback(_host_and_port(address)[0])
    with ExitStack() as stack:
        stack.enter_context(patches.ray_without_reports())
        stack.enter_context(warnings.catch_warnings(action="ignore", category=FutureWarning))
        if loopback:
            stack.enter_context(patches.ray_on_loopback())
        yield


def _start(ray: Any, workers: int, gpus: int) -> None:
    with patches.ray_without_api_server():
        ray.init(
            address="local",
            num_cpus=workers,
            num_gpus=gpus,
            resources={"TPU": 0},  # looking for TPUs can ask the cloud's metadata service
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
        )


def _join(ray: Any, address: str) -> None:
    check_address(address)
    with _joining(address):
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)


def check_address(address: str) -> None:
    """Ray itself would go on trying for many minutes."""
    host, port = _host_and_port(address)
    if address != "auto":
        with _joining(address):
            socket.create_connection((host, port), CONNECT_SECONDS).close()


@contextmanager
def _joining(address: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ValueError, ImportError) as error:
        raise InputError(
            f'The Ray cluster at "{address}" can\'t be joined ({brief(str(error), 300)}). '
            "Check the address that `ray start --head` printed, and that this machine is one of its nodes."
        ) from None


def _host_and_port(address: str) -> tuple[str, int]:
    if address == "auto":
        return "", 0
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.hostname and parts.port and parts.scheme in ("", "ray"):
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise InputError(f'Found {brief(address)} as the Ray address. Give HOST:PORT, ray://HOST:PORT or "auto".')


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
