import json

import couplets as helpers
import pytest
import tiny
import transformers as hf

import mechplan as mp
from mechplan.cli import options
from mechplan.cli.main import main
from mechplan.loading import Footprint
from mechplan.studies.rhyme import paper


def run(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["rhyme", *map(str, arguments)])
    return stop.value.code


@pytest.fixture
def no_weights(monkeypatch, tmp_path):
    monkeypatch.setattr(options, "load", lambda *_: pytest.fail("weights were loaded"))
    monkeypatch.setenv("MECHPLAN_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def test_a_dry_run_trains_nothing_and_writes_nothing(no_weights, tmp_path, capsys):
    assert run("--dry-run") == 0
    assert "960 if the model can't rhyme" in capsys.readouterr().out and not list(tmp_path.iterdir())


def test_a_dry_run_sizes_the_papers_model_from_its_configuration(no_weights, tmp_path, capsys):
    sizes = {"hidden_size": 5376, "intermediate_size": 21504, "num_key_value_heads": 16, "head_dim": 128}
    text = hf.Gemma3TextConfig(**helpers.PAPER_SHAPE, **sizes)
    tiny._multimodal(text).save_pretrained(tmp_path / "gemma")
    assert run("--model", tmp_path / "gemma", "--heads", "paper", "--dtype", "bfloat16", "--dry-run") == 0
    assert "54.0 GB of weights in bfloat16" in capsys.readouterr().out  # 27.0 billion of them


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_size_is_that_of_the_weights(family, tiny_folder):
    weights = tiny.reference(tiny_folder(family)).parameters()
    assert Footprint.read(str(tiny_folder(family)), "cpu").weight_bytes == sum(4 * weight.numel() for weight in weights)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--heads", "paper"], "62 layers of 32 query heads. This model has 4 layers of 4"),
        (["--heads", "1.4"], "no head 1.4"),
        (["--heads", "papers"], '"paper"'),
        (["--head-layers", "2-9"], "no layer 4"),
        (["--min-rhyme-rate", "20"], "from 0 to 1"),
        (["--model", "organism:rhymer"], "no organism"),
        (["absent.csv"], "absent.csv"),
    ],
)
def test_bad_input_exits_with_2_before_any_weights(flags, words, no_weights, capsys):
    assert run(*flags) == 2
    assert words in capsys.readouterr().err


def test_a_users_file_and_a_model_that_cannot_rhyme(tmp_path, capsys):
    folder = tiny.save("qwen3", tmp_path / "model", words=helpers.tokenizer())
    (tmp_path / "lines.csv").write_text("base,donor\nI saw <img src=x> at sea,rain\nWe left at night,door\n")
    assert run(tmp_path / "lines.csv", "--model", folder, "--samples", 2, "--out", tmp_path / "out") == 0
    summary, page = json.loads((tmp_path / "out/summary.json").read_text()), (tmp_path / "out/report.html").read_text()
    assert (summary["verdict"], summary["pairs"], summary["rhyme_rate"]) == ("cannot do task", 2, 0)
    assert "I saw &lt;img src=x&gt; at sea" in page and "Samples: at most" in capsys.readouterr().err


@pytest.mark.acceptance
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_preset_runs_on_a_multimodal_gemma_of_the_papers_shape(dtype, installs, tmp_path, capsys):
    folder, small = helpers.random_gemma(tmp_path / "gemma"), ["--pairs", 2, "--samples", 1, "--probe-lines", 12]
    assert (
        run("--model", folder, "--heads", "paper", "--dtype", dtype, *small, "--force", "--out", tmp_path / "out") == 0
    )
    report = mp.Report.load(tmp_path / "out")
    assert [*map(tuple, report.heads)] == paper.HEADS and report.dtype == dtype and report.executor == "fast"
    assert len(report.source_effect) == 62 and report.source_effect[0] == pytest.approx(1, abs=0.2)
    assert report.sweep["effects"]["two_stage"] is not None and report.paper_heads["two_stage"] is not None
    assert "the paper (google/gemma-3-27b-it)" in capsys.readouterr().out and not installs
