from typing import Annotated

import typer

from mechplan.cli import options

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def plan(
    items: Annotated[
        str,
        typer.Argument(
            help="One of our sets, a-an or much-many; or CSV, TSV, JSON or JSON Lines with prompt, lead and goal."
        ),
    ] = "a-an",
    model: options.Model = MODEL,
    out: options.OutDir = None,
    context: Annotated[
        list[str] | None,
        typer.Option(
            help="A text with {goal} in it, after which that word comes next. Repeat it for several.",
            show_default="three in English",
        ),
    ] = None,
    layers: Annotated[
        str | None, typer.Option(help="Choose among these layers, as in 20-28.", show_default="all")
    ] = None,
    force: options.Force = False,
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
    """Test whether a model holds a later word, and chooses the word before it to fit, as "an" before "architect"."""
    from mechplan.studies.plan.items import checked_contexts, read_items
    from mechplan.studies.plan.study import checked_run, study_plan

    given = read_items(items)
    contexts = checked_contexts(context or None)
    chosen = options.parse_layers(layers, "--layers")
    runtime = options.runtime(memory_gb, workers, ray)
    loading = options.Loading(model, device, dtype, revision, trust_pickle, n_ctx)
    out = options.folder(out, "plan", given, model, contexts, chosen, seed, *loading.naming)
    outline = options.outline(loading)
    outline.check_layers(chosen, "--layers")
    checked_run(outline, given, contexts)
    loaded = options.load(loading)
    report = study_plan(
        loaded, given, contexts=contexts, layers=chosen, force=force, out=out, seed=seed, runtime=runtime
    )
    options.show(report, out)
