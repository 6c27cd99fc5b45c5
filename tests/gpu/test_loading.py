import json

import pytest
import tiny
import torch

import mechplan as mp
from mechplan.cli.main import main


def command(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code


@pytest.mark.parametrize("where", [{"device": "gpu:0"}, {"device_map": {"": "gpu:0"}}])
def test_float64_is_refused_where_there_is_none(where, rules, tiny_folder):
    assert next(mp.load(tiny_folder("llama"), dtype="float64", **where).parameters()).dtype == torch.float64
    rules.float64 = False
    with pytest.raises(mp.InputError, match='"gpu:0" has no float64. Use float32'):
        mp.load(tiny_folder("llama"), dtype="float64", **where)


def test_a_folder_in_the_earlier_default_names_the_flags_that_go_on(tiny_folder, tmp_path, monkeypatch, capsys):
    """Its name came from a command with no --dtype, so that flag alone would start another folder."""
    monkeypatch.chdir(tmp_path)
    handoff = ["handoff", "--model", tiny_folder("llama"), "--device", "gpu:0"]
    with monkeypatch.context() as earlier:
        earlier.setattr("mechplan.engine.models.load.default_dtype", lambda *_: torch.bfloat16)
        assert command(*handoff) == 0
    (folder,) = tmp_path.glob("runs/*")
    out = folder.relative_to(tmp_path)
    assert command(*handoff) == 2
    message = capsys.readouterr().err.splitlines()[-1]
    assert f"--out {out}" in message and "--dtype bfloat16" in message and 'dtype="bfloat16"' in message
    assert command(*handoff, "--out", out, "--dtype", "bfloat16") == 0


def test_other_changes_get_no_hint_about_the_dtype(gpu_model, tmp_path):
    mp.patch_heads(gpu_model("llama"), tiny.pairs(), layers=[2], out=tmp_path)
    with pytest.raises(mp.InputError, match="different run") as refusal:
        mp.patch_heads(gpu_model("llama"), tiny.pairs(), layers=[1], out=tmp_path)
    assert "--dtype" not in str(refusal.value)


@pytest.mark.acceptance
def test_handoff_finds_gpt2s_heads(tmp_path):
    assert command("handoff", "--device", "gpu:0", "--out", tmp_path) == 0
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["device"], summary["dtype"], summary["verdict"]) == ("gpu:0", "float32", "handoff")
    assert sorted(summary["heads"]) == [[7, 3], [7, 9], [8, 6], [8, 10]]
