from pathlib import Path
from typing import Annotated, Any

import typer

from mechplan.cli import options


def reasoning(
    traces: Annotated[
        Path | None,
        typer.Argument(
            help="CSV, TSV, JSON or JSON Lines with prompt, reasoning, options, answer and trajectory. "
            "With no reasoning column, the model's own is sampled.",
            show_default="games on the DoorKey grid",
            readable=False,
        ),
    ] = None,
    model: options.Model = "organism:reasoner",
    out: options.OutDir = None,
    preset: options.Preset = "auto",
    suffix: Annotated[
        str | None, typer.Option(help=r"Text that forces the answer; \n is a newline.", show_default="the preset's")
    ] = None,
    layers: Annotated[
        str | None, typer.Option(help="Edit these layers, as in 15 or 4-8.", show_default="up to 8, evenly spread")
    ] = None,
    window: Annotated[int, typer.Option(min=1, help="Edit this many of the reasoning's last tokens.")] = 12,
    edited: Annotated[int, typer.Option(min=1, help="Try each edit on up to this many decisions.")] = 100,
    trajectories: Annotated[int, typer.Option(min=1, help="Games to play, with no TRACES.")] = 40,
    max_steps: Annotated[int, typer.Option(min=1, help="Moves in a game.")] = 8,
    max_tokens: Annotated[int, typer.Option(min=1, help="Tokens in a sampled response.")] = 1024,
    temperature: Annotated[float, typer.Option(min=0, help="For sampled responses.")] = 0.7,
    template_options: options.TemplateOptions = None,
    seed: options.Seed = 0,
    device: options.Device = None,
    dtype: options.Dtype = None,
    revision: options.Revision = None,
    trust_pickle: options.TrustPickle = False,
    n_ctx: options.NCtx = None,
    memory_gb: options.MemoryGb = None,
    workers: options.Workers = 0,
    ray: options.Ray = None,
) -> None:
    """Find when a model commits to its answer, and whether its reasoning can be transplanted or steered."""
    settings: dict[str, Any] = {
        "preset": preset,
        "suffix": suffix and suffix.replace(r"\n", "\n"),
        "layers": options.parse_layers(layers, "--layers"),
        "window": window,
        "edited": edited,
        "trajectories": trajectories,
        "max_steps": max_steps,
        "max_tokens": max_tokens,
        "temperature": temperature,
        "seed": seed,
    }
    runtime = options.runtime(memory_gb, workers, ray)
    from mechplan.studies.reasoning import read_decisions
    from mechplan.studies.reasoning.study import check_study, study_reasoning

    given = None if traces is None else read_decisions(traces)
    settings |= options.parse_template_options(template_options)
    loading = options.Loading(model, device, dtype, revision, trust_pickle, n_ctx)
    out = options.folder(out, "reasoning", given, model, settings, *loading.naming)
    outline = options.outline(loading)
    outline.check_layers(settings["layers"], "--layers")
    check_study(outline, given, settings)
    report = study_reasoning(options.load(loading), given, **settings, out=out, runtime=runtime)
    options.show(report, out)
