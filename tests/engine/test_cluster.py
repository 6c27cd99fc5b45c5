import ipaddress
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial

import hooked
import numpy as np
import planted_circuit
import psutil
import pytest
import tiny
import torch

import mechplan as mp
from mechplan.core.store.folder import Folder
from mechplan.engine.cluster import pool
from mechplan.engine.cluster.connection import shares
from mechplan.engine.cluster.worker import Recipe, Worker, packed_model, packed_task
from mechplan.engine.models.adapter import adapt
from mechplan.engine.pieces import complete

pytest.importorskip("ray")
TWO = mp.Runtime(workers=2)
HEAD = """
import sys, mechplan as mp
from mechplan.engine.cluster.connection import connected
with connected(mp.Runtime(workers=1), 0) as cluster:
    print(cluster.ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def stop_workers():
    yield
    pool.close()


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return planted_circuit.save(tmp_path_factory.mktemp("planted"))


@pytest.fixture(scope="module")
def alone(planted):
    """The circuit that one process finds."""
    mp.discover_circuit(*planted_circuit.load(planted), out=planted / "alone")
    return planted / "alone"


def same_circuit(first, second):
    one, other = (json.loads((folder / "circuit.json").read_text()) for folder in (first, second))
    names = [[(edge["sender"], edge["receiver"]) for edge in found["edges"]] for found in (one, other)]
    figures = [[found["faithfulness"], *(edge["score"] for edge in found["edges"])] for found in (one, other)]
    return names[0] == names[1] and np.allclose(*figures, atol=1e-5)


def until(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def worker():
    return Worker(torch.get_num_threads(), 0, [])


@pytest.mark.parametrize(
    ("nodes", "workers", "span", "expected"),
    [
        ([{"CPU": 8}, {"CPU": 4}, {}], 0, 0, (2, 4, 0)),
        ([{"CPU": 8}, {"CPU": 4}], 3, 0, (3, 4, 0)),
        ([{"CPU": 4}, {"CPU": 16, "GPU": 4}], 0, 0, (4, 4, 1)),
        ([{"CPU": 3, "GPU": 1}], 3, 1, (3, 1, 0.333)),
        ([{"CPU": 16, "GPU": 5}], 0, 2, (2, 8, 2)),
    ],
)
def test_workers_share_what_the_cluster_has(nodes, workers, span, expected):
    assert shares(nodes, workers, span) == expected


def test_more_workers_than_fit_are_refused():
    with pytest.raises(mp.InputError, match="2 CPU.* for 3 worker"):
        shares([{"CPU": 2}], 3, 0)


def test_a_worker_loads_by_name_only_the_drivers_very_weights(tiny_folder):
    model, other = mp.load(tiny_folder("llama"), device="cpu"), worker()
    assert other.find(Recipe.of(adapt(model)))
    with torch.no_grad():
        next(model.embed.parameters())[300, 1] += 1
    assert not other.find(Recipe.of(adapt(model)))


@pytest.mark.parametrize("family", ["gpt2", "gemma3-multimodal", "gpt-oss", "qwen3.5", *hooked.FAMILIES])
def test_a_sent_model_runs_tasks_that_travel_without_it(tiny_model, family):
    model, other = tiny_model(family), worker()
    base, donor = tiny.runs(model)
    run = base.edit(mp.patch(mp.head(1, 0), donor))
    packed = packed_task(lambda: {"logits": run[mp.logits()], "model": id(run.model)}, model)
    assert other.receive(packed_model(model), Recipe.of(adapt(model))) and len(packed) < 20_000
    piece = other.run(packed).piece
    assert piece["model"] == id(other.model) != id(model)
    assert torch.allclose(piece["logits"], run[mp.logits()], atol=1e-5)


def test_a_tasks_own_sweep_stays_on_its_worker_and_off_the_drivers_disk(tiny_model, tmp_path):
    model, other, folder = tiny_model("llama"), worker(), Folder(tmp_path)
    assert other.find(Recipe.of(adapt(model)))
    packed = packed_task(lambda: {"found": mp.patch_heads(model, tiny.pairs(), out=folder, runtime=TWO)}, model)
    outcome = other.run(packed)
    assert np.allclose(outcome.piece["found"].values, mp.patch_heads(model, tiny.pairs()).values, atol=1e-5)
    assert not pool._pools and not list(tmp_path.iterdir()) and "Intervals from 3" in " ".join(outcome.warnings)


def test_a_model_with_hooks_stays_in_this_process(tiny_folder):
    model = mp.load(tiny_folder("llama"), device="cpu")
    plain = mp.patch_heads(model, tiny.pairs()).values
    model.hook_dict["blocks.0.hook_mlp_out"].add_hook(lambda x, hook: x * 0)
    with pytest.warns(mp.MechplanWarning) as said:
        found = mp.patch_heads(model, tiny.pairs(), runtime=TWO).values
    assert any("without Ray" in str(one.message) for one in said) and abs(found - plain).max() > 0.01


def test_a_bad_address_is_refused_at_once(tiny_model):
    with socket.socket() as closed:  # ours, and never listening
        closed.bind(("127.0.0.1", 0))
        for address, message in (
            ("head", "Give HOST:PORT"),
            (f"127.0.0.1:{closed.getsockname()[1]}", "can't be joined"),
        ):
            with pytest.raises(mp.InputError, match=message):
                mp.patch_heads(tiny_model("llama"), tiny.pairs(), runtime=mp.Runtime(ray=address))


@pytest.mark.slow
def test_two_workers_give_one_process_its_values_and_outlive_a_kill(planted, alone, tmp_path):
    model, pairs = planted_circuit.load(planted)
    session, before = mp.Run(model, pairs.base, runtime=TWO).session, set(psutil.Process().children(recursive=True))

    def meet(name):  # ends only once two pieces run at the same time
        (tmp_path / f"meet-{name}").touch()
        while len(list(tmp_path.glob("meet-*"))) < 2:
            time.sleep(0.05)
        return {"pid": os.getpid(), "model": id(session.adapter.model)}

    def meeting():
        for path in tmp_path.glob("meet-*"):
            path.unlink()
        pieces = complete(session, {name: partial(meet, name) for name in "ab"}, Folder(), "")
        return {(piece["pid"], piece["model"]) for piece in pieces}

    workers, metric = meeting(), mp.Metric(lambda x: x[-1].norm(), mp.resid(2))
    spread, here = (mp.patch_heads(model, pairs, metric=metric, runtime=runtime) for runtime in (TWO, None))
    assert np.allclose(spread.values, here.values, atol=1e-5) and spread.provenance["executor"] == "fast"
    mp.discover_circuit(model, pairs, out=tmp_path / "two", runtime=TWO)
    assert same_circuit(alone, tmp_path / "two")
    assert len(workers) == 2 and os.getpid() not in dict(workers) and meeting() == workers

    started = set(psutil.Process().children(recursive=True)) - before
    listening = [x.laddr.ip for one in started for x in one.net_connections() if x.status == psutil.CONN_LISTEN]
    assert listening and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening)
    assert not any("dashboard.py" in " ".join(one.cmdline()) for one in started)
    assert all(psutil.Process(pid).environ()["RAY_USAGE_STATS_ENABLED"] == "0" for pid, _ in workers)

    def counted(number):
        with (tmp_path / "log").open("a") as log:
            print(number, file=log)
        if number == 3 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            psutil.Process().kill()
        return {"number": number}

    def unsendable(lock):  # it runs in this process, with a sweep of its own, while the workers are busy
        mp.patch_heads(model, pairs[:12], layers=[2], runtime=TWO)
        return {"number": 6}

    tasks = {str(number): partial(counted, number) for number in range(6)} | {
        "6": partial(unsendable, threading.Lock())
    }
    with pytest.warns(mp.MechplanWarning) as said:
        assert [piece["number"] for piece in complete(session, tasks, Folder(), "")] == list(range(7))
    assert sorted((tmp_path / "log").read_text().split()) == list("0123345")
    assert all(any(words in str(one.message) for one in said) for words in ("worker died", "can't be sent"))
    with pytest.raises(mp.InputError, match="row 1: the metric"):
        mp.patch_heads(model, pairs, metric=mp.Metric(lambda x: x, mp.resid(2)), runtime=TWO)


@pytest.mark.acceptance
def test_a_killed_run_keeps_its_pieces_and_resumes_on_a_cluster_without_its_disk(planted, alone, tmp_path):
    folder, out = shutil.copytree(planted, tmp_path / "model"), tmp_path / "out"
    command = ["discover", folder / "pairs.jsonl", "--model", folder, "--out", out, "--workers", "2"]
    with subprocess.Popen([sys.executable, "-m", "mechplan", *command]) as run:
        try:
            until(lambda: len(list(out.glob("pieces/*.safetensors"))) > 3 or run.poll() is not None)
            children = psutil.Process(run.pid).children(recursive=True)
            agents = [one for one in children if "Agent" in " ".join(one.cmdline()[:1])]
        finally:
            run.kill()
    for agent in agents:  # by themselves, these two take a minute to notice
        with suppress(psutil.NoSuchProcess):
            agent.kill()
    until(lambda: not any(one.is_running() and one.status() != psutil.STATUS_ZOMBIE for one in children), 120)
    saved = {path: path.stat().st_mtime_ns for path in out.glob("pieces/*.safetensors")}
    assert saved and not (out / "circuit.json").exists()

    model, pairs = planted_circuit.load(folder)
    shutil.rmtree(folder)
    with subprocess.Popen(
        [sys.executable, "-c", HEAD], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as head:
        try:
            address = next(line for line in head.stdout if line.startswith("127.0.0.1:")).strip()
            mp.discover_circuit(model, pairs, out=out, runtime=mp.Runtime(ray=address))
        finally:
            pool.close()
            head.communicate("")
    assert same_circuit(alone, out) and saved == {path: path.stat().st_mtime_ns for path in saved}
