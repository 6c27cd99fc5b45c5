"""Every command refuses a bad flag before it loads weights, or trains an organism."""

import shlex
import socket

import couplets
import numpy as np
import pandas as pd
import pytest
import tiny
import transformers as hf
import typer
from hub import Hub
from transformer_lens.model_bridge import TransformerBridge

import mechplan as mp
from mechplan import organisms
from mechplan.cli.main import app, main
from mechplan.loading import read_outline
from mechplan.studies import memory
from mechplan.studies.memory.probes.bundle import live
from mechplan.studies.memory.probes.fitting import Head
from mechplan.studies.memory.replay.study import GENERATED
from mechplan.toolkit import Sizes

FLAGS = {
    name: {flag for option in command.params for flag in option.opts}
    for name, command in typer.main.get_command(app).commands.items()
}
COMMANDS = [name for name, flags in FLAGS.items() if "--model" in flags]
LOADS = "(it went on to load the weights)"


class LoadingError(BaseException):
    """Weights were asked for. No handler of a loader's failures catches this."""


def bundle(model, context="recent", tasks=()):
    head = Head(mp.Probe.fit(np.eye(32)[:4], [0, 1, 0, 1]), 0.5, 1.0)
    return memory.Bundle(live(model), {("compress", context): [head]}, list(tasks), {})


@pytest.fixture(scope="module")
def home(tmp_path_factory, tiny_model):
    """Models of 3 layers of 4 heads, but for "hybrid", and inputs."""
    home = tmp_path_factory.mktemp("home")
    tiny.save("gpt2", home / "model", couplets.tokenizer(), n_positions=8192)
    tiny.save("gpt2", home / "small")
    tiny.save("qwen3.5", home / "hybrid")
    hf.T5Config().save_pretrained(home / "t5")
    hf.LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(home / "wordless")
    pairs = pd.DataFrame({"base": tiny.BASES, "donor": tiny.DONORS, **tiny.ANSWERS})
    pairs.to_csv(home / "pairs.csv", index=False)
    pairs[:1].to_csv(home / "one.csv", index=False)
    pairs.replace("Mary gave", "Zebedee gave", regex=True).to_csv(home / "uneven.csv", index=False)
    pairs.assign(base_answer="[7, 99999]").to_csv(home / "ids.csv", index=False)
    pairs.assign(target="zebra").to_csv(home / "spans.csv", index=False)
    (home / "lines.csv").write_text("base,donor\nI saw a ship at sea,Spain\nWe left at night,door\n")
    bundle(tiny_model("gpt2")).save(home / "good")
    bundle(tiny_model("gpt2"), "full").save(home / "full")
    bundle(tiny_model("qwen3.5")).save(home / "deeper")
    bundle(tiny_model("gpt2"), tasks=[run.task for run in generated()]).save(home / "seen")
    return home


def generated():
    return memory.read_trajectories(memory.generate_runs(**GENERATED))


@pytest.fixture
def run(home, monkeypatch, capsys, tmp_path):
    """Runs a command on the folder "model", unless it names another. It gives the refusal, or LOADS."""

    def loading(*_, **__):
        raise LoadingError

    monkeypatch.chdir(home)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setattr(TransformerBridge, "boot_transformers", loading)
    monkeypatch.setattr(hf.PreTrainedModel, "from_pretrained", classmethod(loading))
    monkeypatch.setattr(organisms, "folder", loading)
    monkeypatch.setattr("mechplan.studies.memory.similarity._load", lambda name: None)
    Hub(tmp_path / "hub", monkeypatch)

    def run(line):
        command, *flags = shlex.split(line)
        with pytest.raises((SystemExit, LoadingError)) as stop:
            main([command, "--model", "model", *flags])
        if stop.type is LoadingError:
            return LOADS
        assert stop.value.code == 2 and not (home / "runs").exists()
        return capsys.readouterr().err.splitlines()[-1]

    return run


@pytest.fixture
def closed_port():
    """A port that we hold, on which nothing listens."""
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        yield ours.getsockname()[1]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_takes_the_same_flags_for_its_model(command, run):
    assert FLAGS[command] >= {"--revision", "--trust-pickle", "--n-ctx", "--device", "--dtype"}
    assert run(f"{command} --model ~/model --dtype bf16 --n-ctx 8000 --revision main --out ~draft") == LOADS


GOOD = [
    "handoff ~/pairs.csv --model small --heads 2.3 --head-layers 2",
    "handoff uneven.csv --model small --align last",
    "handoff --model hybrid --heads 1.0 --head-layers 0-1",
    "discover uneven.csv --model small --drop-bad-rows",
    "plan much-many --model small --layers 1-2",
    "rhyme --model organism:rhyme-handoff",
    "rhyme lines.csv --align last",
    "reasoning --model organism:reasoner --layers 2",
    "belief --model organism:reasoner --layer 2",
    "probe --target recall --context bank --limit 8",
    "memory --model small --bundle ~/good --limit 1",
]


@pytest.mark.parametrize("line", GOOD)
def test_good_flags_go_on_to_the_weights(line, run):
    assert run(line) == LOADS


SHARED = {
    "--model ./absent": "not a model folder",
    "--model owner/absent": "not in the cache",
    "--model organism:absent": "no organism",
    "--model t5": "not a causal language model",
    "--revision step1000": 'no revision "step1000"',
    "--device cuda:99": "not available",
    "--dtype int4": "dtype is one of",
    "--n-ctx 8193": "only 8192 positions",
    "--seed -1": "--seed",
    "--memory-gb nan": "above 0",
    "--workers -1": "--workers",
    "--template-options []": "JSON object",
    "--ray nowhere": "HOST:PORT",
}
THINKING = """--template-options '{"enable_thinking": false}'"""
OWN = {
    "handoff --heads 3.0": "no layer 3",
    "handoff --heads 0.4": "no head 0.4",
    "handoff --heads 0.1,0.1": "twice",
    "handoff --head-layers 1-3": "no layer 3",
    "handoff --model hybrid --heads 0.0": "no attention heads",
    "handoff --model hybrid --head-layers 2": "no attention heads",
    "handoff --n-ctx 8": "context holds 8",
    "handoff --model wordless": "tokenizer",
    "handoff uneven.csv --model small": "don't line up",
    "handoff spans.csv --model small": "zebra",
    "handoff ids.csv --model small": "token id 99999",
    "discover --threshold 2": "at most 1",
    "discover --n-ctx 8": "context holds 8",
    "discover uneven.csv --model small": "--drop-bad-rows",
    "discover one.csv --model small": "one distinct pair",
    "discover ids.csv --model small": "token id 99999",
    "discover --metric ~draft/mine.py:mine": "no file",
    "plan --layers 1-3": "no layer 3",
    "plan --n-ctx 8": "context holds 8",
    "plan --context the": "{goal}",
    "plan --model wordless": "tokenizer",
    "rhyme --parts handoff,rhyming": "one or more of",
    "rhyme --heads 3.0": "no layer 3",
    "rhyme --model hybrid --heads 0.0": "no attention heads",
    "rhyme --n-ctx 8193 --dry-run": "only 8192 positions",
    "rhyme --model organism:rhyme-handoff --n-ctx 24": "context holds 24",
    "rhyme --model organism:reasoner": "single tokens",
    "rhyme lines.csv": "don't line up",
    "reasoning --layers 15": "no layer 15",
    "reasoning --max-tokens 8192": "no room",
    "reasoning --temperature nan": "temperature",
    "reasoning --model wordless": "tokenizer",
    "belief --layer 3": "no layer 3",
    "belief --max-tokens 8192": "no room",
    "belief --l2 0": "l2",
    "belief --temperature inf": "temperature",
    "probe --target mood": "no labels for the target",
    "probe --context everything": "no context",
    "probe --labels file": 'no "labels"',
    "probe --labels annotator": "--endpoint",
    "probe --limit 2": "raise the limit",
    "probe --distillation nan": "distillation",
    "probe --n-ctx 8": "context of 8 tokens",
    "probe --model wordless": "tokenizer",
    "probe ~draft": "~draft",
    "memory --labels file": 'no "labels"',
    "memory --summariser llm --endpoint nowhere --endpoint-model any": "is a URL",
    "memory --limit 1": "raise the limit",
    "memory --bundle absent": "absent",
    "memory --model small --bundle full": "--context recent",
    "memory --bundle deeper": "this model's 3 layers",
    "memory --model small --bundle seen": "every one of these tasks",
    "memory --model wordless": "tokenizer",
    **{f"{name} {THINKING}": "no chat template" for name in ("reasoning", "belief", "probe", "memory")},
    f"memory --model small --bundle good {THINKING}": "was fitted with the template options",
}
BAD = OWN | {
    f"{command} {flags}": words
    for command in COMMANDS
    for flags, words in SHARED.items()
    if flags.split()[0] in FLAGS[command]
}


@pytest.mark.parametrize("line", BAD)
def test_a_bad_flag_is_refused_first(line, run):
    assert BAD[line] in run(line)


@pytest.mark.parametrize("command", [name for name in COMMANDS if "--ray" in FLAGS[name]])
def test_a_cluster_that_is_down_is_refused_first(command, run, closed_port):
    assert "can't be joined" in run(f"{command} --ray 127.0.0.1:{closed_port}")


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_an_outline_has_the_models_shape_and_tokens(family, tiny_folder, tiny_model):
    outline = read_outline(str(tiny_folder(family)))
    prompts = [*tiny.BASES, [{"role": "user", "content": "Hello"}]]
    assert Sizes.of(outline) == Sizes.of(tiny_model(family))
    ours, theirs = ([one.tokens for one in mp.Run(x, prompts).examples] for x in (outline, tiny_model(family)))
    assert ours == theirs
