"""The options that the commands on agent runs share."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from mechplan.core.errors import InputError
from mechplan.studies import memory

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"

Trajectories = Annotated[
    Path | None,
    typer.Argument(
        help="An agent's logs: JSON, JSON Lines, Parquet, one of Inspect's .eval files, or a folder.",
        show_default="generated runs",
        readable=False,
    ),
]
Limit = Annotated[int | None, typer.Option(min=1, help="Take this many runs, spread over the tasks.")]
Labels = Annotated[
    Literal["rules", "file", "annotator"], typer.Option(help="Where the labels for compress and recall come from.")
]
Url = Annotated[
    str | None, typer.Option(metavar="URL", help="An OpenAI-compatible endpoint. A key goes in MECHPLAN_API_KEY.")
]
EndpointModel = Annotated[str | None, typer.Option(help="The model to ask at the endpoint.")]
EndpointTokens = Annotated[
    int, typer.Option(min=1, help="The longest reply to ask for. Raise it for a reasoning model.")
]
Encoder = Annotated[str, typer.Option(help="The sentence-transformers model that measures similarity.")]
Cache = Annotated[bool, typer.Option(help="Keep the model's states and an annotator's answers in the cache folder.")]


def endpoint(url: str | None, model: str | None, max_tokens: int, uses: dict[str, bool]) -> Any:
    """The endpoint, if one is named. `uses` has the flags that would need it."""
    needing = [flag for flag, used in uses.items() if used]
    if needing and not (url and model):
        raise InputError(f"{needing[0]} needs --endpoint URL and --endpoint-model NAME. There is no default endpoint.")
    if (url or model) and not needing:
        raise InputError(f"An endpoint is named, and nothing would use it. Add {' or '.join(uses)}.")
    return memory.Endpoint(url, model, max_tokens=max_tokens) if url and model else None
