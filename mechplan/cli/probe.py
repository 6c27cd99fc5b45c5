from typing import Annotated, Any

import typer

import mechplan as mp
from mechplan.cli import agents, options
from mechplan.studies import memory


def probe(
    trajectories: agents.Trajectories = None,
    model: options.Model = agents.SMOLLM,
    out: options.OutDir = None,
    limit: agents.Limit = None,
    target: Annotated[
        list[str] | None,
        typer.Option(
            help="What to predict: tool_call, compress (can older steps be summarised?), recall (are they needed?) "
            "or a label in the logs. It may be given several times.",
            show_default="all",
        ),
    ] = None,
    labels: agents.Labels = "rules",
    context: Annotated[
        list[str] | None,
        typer.Option(
            help="Also probe a shortened history, which is slow: recent (the opening and the last two steps), "
            "retrieved (those and similar older steps) or bank (recent, at five turns). It may be given several times."
        ),
    ] = None,
    k: Annotated[
        list[int] | None,
        typer.Option(min=1, help="How many older steps to retrieve. Give it several times to sweep.", show_default="5"),
    ] = None,
    cap: Annotated[
        list[int] | None,
        typer.Option(
            min=1, help="The most tokens in a retrieved history. Give it several times to sweep.", show_default="16384"
        ),
    ] = None,
    distillation: Annotated[
        float,
        typer.Option(
            min=0,
            max=1,
            help="How far probes of the recent history learn from the whole history's, and not the labels.",
        ),
    ] = 0.5,
    encoder: agents.Encoder = agents.ENCODER,
    endpoint: agents.Url = None,
    endpoint_model: agents.EndpointModel = None,
    endpoint_tokens: agents.EndpointTokens = 256,
    cache: agents.Cache = True,
    template_options: options.TemplateOptions = None,
    seed: options.Seed = 0,
    device: options.Device = None,
    dtype: options.Dtype = None,
    revision: options.Revision = None,
    trust_pickle: options.TrustPickle = False,
    n_ctx: options.NCtx = None,
    memory_gb: options.MemoryGb = None,
) -> None:
    """Probe a model's state for an agent's next action.

    The model reads each run up to each assistant message, and a linear probe of its state predicts something about
    that message. It is scored on held-out tasks, beside controls that see only the history's length or its words.
    """
    runs = None if trajectories is None else memory.read_trajectories(options.expanded(trajectories), limit)
    server = agents.endpoint(endpoint, endpoint_model, endpoint_tokens, {"--labels annotator": labels == "annotator"})
    contexts = [*(context or []), *["retrieved"] * bool(k or cap)]
    chosen: dict[str, Any] = {"limit": limit, "targets": target or None, "contexts": contexts}
    chosen |= {"k": k or [5], "cap": cap or [16384]}
    chosen |= {"labels": memory.Annotator(server, cache) if server else labels, "distillation": distillation}
    runtime = mp.Runtime(memory_gb=memory_gb)
    chosen |= options.parse_template_options(template_options)
    loading = options.Loading(model, device, dtype, revision, trust_pickle, n_ctx)
    out = options.folder(out, "probe", runs, model, chosen, encoder, seed, *loading.naming)
    similarity = memory.Similarity(encoder) if "retrieved" in contexts else None
    from mechplan.studies.memory.preflight import check_preaction

    check_preaction(options.outline(loading), runs, chosen, seed)
    loaded = options.load(loading)
    _, report = memory.study_preaction(
        loaded, runs, **chosen, similarity=similarity, cache=cache, out=out, seed=seed, runtime=runtime
    )
    options.show(report, out)
