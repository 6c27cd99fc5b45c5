from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import mechplan as mp
from mechplan.cli import agents, options
from mechplan.studies import memory as study


def memory(
    trajectories: agents.Trajectories = None,
    model: options.Model = agents.SMOLLM,
    out: options.OutDir = None,
    limit: agents.Limit = None,
    bundle: Annotated[
        Path | None,
        typer.Option(
            help="Probes that mechplan probe saved, which decide when to compress.",
            show_default="fit on other tasks",
            readable=False,
        ),
    ] = None,
    labels: agents.Labels = "rules",
    min_tokens: Annotated[
        int, typer.Option(min=0, help="Compress only once the older steps have this many tokens.")
    ] = 1024,
    max_tokens: Annotated[
        int, typer.Option(min=0, help="Past this many tokens, compress whatever the probes say.")
    ] = 8192,
    restore_tokens: Annotated[
        int, typer.Option(min=0, help="The most tokens of summarised steps to send again in full.")
    ] = 512,
    every: Annotated[
        int, typer.Option(min=1, help="Turns between summaries, for the policy that has a fixed schedule.")
    ] = 5,
    action_points: Annotated[
        int, typer.Option(min=0, help="Score the recorded action under each policy at this many points. It is slow.")
    ] = 0,
    summariser: Annotated[
        Literal["extractive", "llm"], typer.Option(help="What writes the summaries. llm needs --endpoint.")
    ] = "extractive",
    selector: Annotated[
        Literal["lexical", "llm"], typer.Option(help="What picks the steps to send in full. llm needs --endpoint.")
    ] = "lexical",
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
    """Replay agent logs with a shortened context.

    The PaMER controller and simpler policies each shorten every request. They are compared by the tokens that they
    send, and by how much of what the next action needs they keep.
    """
    runs = None if trajectories is None else study.read_trajectories(options.expanded(trajectories))
    uses = {"--summariser llm": summariser == "llm", "--selector llm": selector == "llm"}
    server = agents.endpoint(
        endpoint, endpoint_model, endpoint_tokens, uses | {"--labels annotator": labels == "annotator"}
    )
    chosen: dict[str, Any] = {
        "limit": limit,
        "every": every,
        "policy": study.Policy(min_tokens, max_tokens, restore_tokens=restore_tokens),
    }
    chosen["labels"] = study.Annotator(server, cache) if labels == "annotator" else labels
    if action_points:  # or the default folder's name would change
        chosen["action_points"] = action_points
    if summariser == "llm":
        chosen["summarise"] = study.LLMSummariser(server)
    if selector == "llm":
        chosen["select"] = study.LLMSelector(server)
    runtime = mp.Runtime(memory_gb=memory_gb)
    chosen |= options.parse_template_options(template_options)
    loading = options.Loading(model, device, dtype, revision, trust_pickle, n_ctx)
    out = options.folder(out, "memory", runs, model, chosen, bundle, encoder, seed, *loading.naming)
    similarity = study.Similarity(encoder)  # first, so that a missing extra is reported before a download
    from mechplan.studies.memory.preflight import check_replay

    bundle = bundle and options.expanded(bundle)
    check_replay(options.outline(loading), runs, chosen, bundle, seed)
    loaded = options.load(loading)
    chosen |= {"bundle": bundle and study.Bundle.load(bundle, loaded), "similarity": similarity}
    options.show(study.study_memory(loaded, runs, **chosen, cache=cache, out=out, seed=seed, runtime=runtime), out)
