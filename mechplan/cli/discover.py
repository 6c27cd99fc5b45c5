from typing import Annotated

import typer

import mechplan as mp
from mechplan.cli import options, pair_options
from mechplan.core.errors import InputError

EXAMPLE_PAIRS = 96


def discover(
    pairs: pair_options.PairsFile = None,
    model: options.Model = options.GPT2,
    out: options.OutDir = None,
    threshold: Annotated[float, typer.Option(help="The faithfulness that the circuit must reach.")] = 0.95,
    steps: Annotated[int, typer.Option(min=1, help="Gradients for each edge's score: 1 is EAP, more is EAP-IG.")] = 5,
    metric: pair_options.MetricName = None,
    rename: pair_options.Rename = None,
    drop_bad_rows: pair_options.DropBadRows = False,
    prepend_bos: options.PrependBos = None,
    force: options.Force = False,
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
    """Find the smallest faithful circuit, and test it on held-out pairs."""
    if not 0 < threshold <= 1:
        raise InputError(f"--threshold: found {threshold}. Give a faithfulness above 0 and at most 1, such as 0.95.")
    runtime = options.runtime(memory_gb, workers, ray)
    chat = options.parse_template_options(template_options)
    task = pair_options.Task.read(pairs, metric, rename, drop_bad_rows, prepend_bos, **chat)
    task.check_gradients(steps)
    loading = options.Loading(model, device, dtype, revision, trust_pickle, n_ctx)
    inputs = [task.pairs, model, threshold, steps, prepend_bos, seed, *loading.naming, *task.identity]
    out = options.folder(out, "discover", *inputs)
    from mechplan.engine.gradients.passes import check_equal_lengths
    from mechplan.methods.circuits.discovery import checked_halves

    outline = options.outline(loading)
    used = task.usable(outline, ("prompt",))
    used = used or mp.ioi_pairs(EXAMPLE_PAIRS, seed=seed, model=outline, prepend_bos=prepend_bos)
    base, donor = task.checked_runs(outline, used)
    check_equal_lengths(base, donor)
    checked_halves(base, seed)
    loaded = options.load(loading)
    scoring = task.start(loaded, used, runtime)
    report = mp.discover_circuit(
        loaded, used, threshold=threshold, steps=steps, metric=scoring, force=force, out=out, seed=seed, runtime=runtime
    )
    options.show(report, out)
    if report.edges:
        typer.echo(f"Circuit: {out / 'circuit.json'}")
