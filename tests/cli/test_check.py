import json

import families
import pytest
import tiny

from mechplan.cli.main import main
from mechplan.engine.session import Session

METHODS = ["heads", "residual", "paths", "attribution", "edges", "generation"]


@pytest.fixture
def check(tmp_path):
    def run(model, *flags):
        with pytest.raises(SystemExit) as stop:
            main(["check", "--model", str(model), "--out", str(tmp_path / "run"), *flags])
        assert stop.value.code == 0 and (tmp_path / "run" / "report.html").exists()
        return json.loads((tmp_path / "run" / "summary.json").read_text())

    return run


def test_it_prints_the_verdicts_the_device_the_noise_and_the_times(check, tiny_folder, capsys):
    summary = check(tiny_folder("gemma2"))
    assert summary["methods"] == dict.fromkeys(METHODS, "right") and summary["reasons"] == {}
    assert summary["speed"]["seconds"] > 0 and summary["speed"]["transformer_lens_seconds"] > 0
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("cpu, float32", "Rounding noise", "capped at 3", "times ours"))


def test_half_precision_is_right_to_within_a_larger_noise(check, tiny_folder):
    summary = check(tiny_folder("llama"), "--dtype", "bf16")
    assert set(summary["methods"].values()) == {"right"}
    assert min(summary["noise_floor"].values()) > 1e-3


def test_a_refusal_has_its_reason(check, tmp_path):
    summary = check(families.save("mamba", tmp_path / "model"))
    assert summary["methods"]["residual"] == "right" and summary["methods"]["heads"] == "refused"
    assert "heads" in summary["reasons"]["heads"] and "residual" not in summary["reasons"]


def test_a_model_without_a_tokenizer_is_checked_on_ids(check, tmp_path):
    folder = tiny.save("gpt2", tmp_path / "model")
    for path in [*folder.glob("tokenizer*"), *folder.glob("chat_template*")]:
        path.unlink()
    summary = check(folder)
    assert set(summary["methods"].values()) == {"right"}
    assert summary["assumptions"]["It reads text"].startswith("no")


def test_a_fault_that_the_engine_does_not_notice_is_called_wrong(check, tiny_folder, monkeypatch):
    unembed = Session.unembed

    def faulty(session, state, tokens=None):
        return unembed(session, state, tokens) * (1 if tokens is None else 1.1)

    monkeypatch.setattr(Session, "unembed", faulty)
    summary = check(tiny_folder("gpt2"))
    assert summary["methods"]["paths"] == "wrong" and "wrong: paths" in summary["finding"]
