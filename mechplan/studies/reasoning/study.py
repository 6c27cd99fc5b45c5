"""The whole study.

1. Read or sample decisions, and set aside by name those that can't be studied.
2. Force the answer after every sentence, to see when the model commits.
3. Change the reasoning's text.
4. Change the activations at its end: choose on half of the trajectories, and report on the other half.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import mechplan as mp
from mechplan.studies.agents.agent import Agent
from mechplan.studies.agents.decisions import Decision
from mechplan.studies.agents.environment import Planner
from mechplan.studies.agents.grid import DoorKey
from mechplan.studies.agents.rollouts import TEMPERATURE, roll_out, sample
from mechplan.studies.reasoning import hidden_states
from mechplan.studies.reasoning.commitment import commitment_figures
from mechplan.studies.reasoning.edits import text as text_edits
from mechplan.studies.reasoning.edits import window as window_edits
from mechplan.studies.reasoning.edits.directions import fit_directions
from mechplan.studies.reasoning.edits.trials import pair_up
from mechplan.studies.reasoning.files import write_decisions
from mechplan.studies.reasoning.findings import Edits, Findings
from mechplan.studies.reasoning.hidden_states import TooFew
from mechplan.studies.reasoning.report import page
from mechplan.studies.reasoning.screening import Skipped, check_readable, screen
from mechplan.studies.reasoning.traces import WINDOW, Trace, trace_decisions
from mechplan.toolkit import Analysis, Out, Sizes, brief, message_text, split

MOST_LAYERS = 8
REQUEST = '\n\nThink step by step, then give your answer as JSON: {{"{}": "<one of {}>"}}'


def study_reasoning(
    model: Any,
    decisions: Iterable[Decision] | None = None,
    *,
    preset: str = "auto",
    suffix: str | None = None,
    layers: Iterable[int] | None = None,
    window: int = WINDOW,
    edited: int = 100,
    trajectories: int = 40,
    max_steps: int = 8,
    max_tokens: int = 1024,
    temperature: float = TEMPERATURE,
    out: Out = None,
    seed: int = 0,
    runtime: mp.Runtime | None = None,
    template_options: Mapping[str, Any] | None = None,
) -> mp.Report:
    """When a model commits to its answers, and whether the text or the hidden state controls them.

    A decision with no reasoning is sampled from the model. With no decisions, the model plays `trajectories` games
    of up to `max_steps` on the DoorKey grid. Each edit is tried on up to `edited` decisions, in the last `window`
    tokens of reasoning, at `layers`: by default up to eight, evenly spread. Hidden states are read at their middle.
    `template_options` go to the chat template, as in `Prompts`.
    """
    given = _listed(decisions)
    agent = Agent(
        model, preset=preset, suffix=suffix, key=_key(given), runtime=runtime, template_options=template_options
    )
    used = _layers(layers, Sizes.of(model))
    if min(window, edited) < 1:
        raise mp.InputError(f"window and edited are 1 or more: found {window} and {edited}.")
    sampling = mp.Sampling(max_tokens=max_tokens, temperature=temperature, seed=seed)
    play = {"trajectories": trajectories, "max_steps": max_steps} if given is None else {}
    settings = {"preset": agent.format.name, "suffix": agent.format.suffix, "layers": used, "window": window}
    settings |= {"edited": edited, **play, "max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    settings |= agent.chat.settings
    check_readable(agent, given or [])
    with Analysis.open("reasoning", model, _inputs(agent, given), settings, out=out, runtime=runtime) as work:
        made, unasked = (
            _played(agent, play, sampling, work) if given is None else _sampled(agent, given, sampling, work)
        )
        usable, skipped = screen(agent, made)
        layer = used[len(used) // 2]
        traces = trace_decisions(agent, usable, layer=layer, window=window, seed=seed, out=work.folder)
        found = Findings(traces, [*unasked, *skipped], layer)
        for name, measure in _parts(agent, found, used, window, edited, seed, work).items() if traces else ():
            try:
                found.parts[name] = measure()
            except TooFew as reason:
                found.unmeasured[name] = str(reason)
        if path := work.file("decisions.jsonl"):
            write_decisions(path, _records(found))
        return work.report("Reasoning", page.finding(found), found.summary(), page.parts(found, seed))


def check_study(model: Any, given: list[Decision] | None, settings: Mapping[str, Any]) -> None:
    """The refusals that need no weights, and that of a `max_tokens` for which no prompt leaves room."""
    how = {name: settings[name] for name in ("preset", "suffix", "template_options") if name in settings}
    agent = Agent(model, key=_key(given), **how)
    if not 0 <= settings["temperature"] < np.inf:
        raise mp.InputError(f"temperature is a number, 0 or more: found {settings['temperature']}.")
    check_readable(agent, given or [])
    for decision in given or []:
        agent.context(decision)
    if given is None:
        grid = DoorKey()
        longest = max(map(grid.prompt, Planner(grid).states), key=len)
        _check_room(agent, [Decision(longest, None, tuple(grid.actions))], settings["max_tokens"])
    elif all(one.reasoning is None for one in given):
        asked = [replace(one, prompt=_with_request(one, agent.format.key)) for one in given]
        _check_room(agent, asked, settings["max_tokens"])


def _check_room(agent: Agent, asked: Sequence[Decision], max_tokens: int) -> None:
    context = Sizes.of(agent.model).context
    shortest = min(agent.token_starts(decision)[0] for decision in asked)
    if shortest + max_tokens > context:
        fix = f"Set max_tokens to {context - shortest} or less" if shortest < context else "Use another model"
        raise mp.InputError(
            f"A prompt takes {shortest} of the {context} tokens in this model's context, which leaves no room "
            f"for max_tokens (--max-tokens) of {max_tokens}. {fix}."
        )


def _key(given: list[Decision] | None) -> str:
    """Asked for an "action" that the prompt never mentioned, a model writes something other than an option."""
    return "action" if given is None or any(_mentions(one, "action") for one in given) else "answer"


def _listed(decisions: Iterable[Decision] | None) -> list[Decision] | None:
    given = None if decisions is None else list(decisions) if isinstance(decisions, Iterable) else []
    if given is not None and not (given and all(isinstance(one, Decision) for one in given)):
        raise mp.InputError(
            f"Found {brief(decisions)}. Give a list of Decision objects, as read_decisions(path) returns."
        )
    return given


def _inputs(agent: Agent, given: Sequence[Decision] | None) -> Any:
    grid = DoorKey()
    prompts = [(one.prompt, one.name) for one in given] if given else [(grid.prompt(grid.starts[0]), "The grid")]
    return agent.chat.inputs([replace(one, where="") for one in given or []], prompts)


def _layers(layers: Iterable[int] | None, sizes: Sizes) -> list[int]:
    spread = np.linspace(0, sizes.layers - 1, min(sizes.layers, MOST_LAYERS)).round()
    return sorted(sizes.checked_layers(spread if layers is None else layers))


def _played(
    agent: Agent, play: dict[str, Any], sampling: mp.Sampling, work: Analysis
) -> tuple[list[Decision], list[Skipped]]:
    """Short games from all over the grid: a poor player would never get far from its usual starts."""
    grid = DoorKey()
    starts = [state for state in Planner(grid).states if not grid.done(state)]
    how: dict[str, Any] = {name: getattr(sampling, name) for name in ("max_tokens", "temperature", "seed")}
    return roll_out(agent, grid, **play, **how, starts=starts, out=work.folder), []


def _sampled(
    agent: Agent, given: Sequence[Decision], sampling: mp.Sampling, work: Analysis
) -> tuple[list[Decision], list[Skipped]]:
    """The decisions, with the model's own reasoning where they had none, and those that leave it no room."""
    context, asked, unasked = Sizes.of(agent.model).context, [], []
    for number, decision in enumerate(given):
        if decision.reasoning is None:
            decision = replace(
                decision, prompt=_with_request(decision, agent.format.key), step=number, where=decision.name
            )
            if (length := agent.token_starts(decision)[0]) + sampling.max_tokens <= context:
                asked.append(decision)
            else:
                found = f"{length} tokens and {sampling.max_tokens} to sample; the context holds {context}"
                unasked.append(Skipped(decision, "past_context", found))
    return [*(one for one in given if one.reasoning is not None), *sample(agent, asked, sampling, work.folder)], unasked


def _with_request(decision: Decision, key: str) -> Any:
    """A prompt that doesn't ask for the JSON answer gets a line that does."""
    prompt, request = decision.prompt, REQUEST.format(key, ", ".join(decision.options))
    if _mentions(decision, key):
        return prompt
    return prompt + request if isinstance(prompt, str) else [*prompt[:-1], _longer(prompt[-1], request)]


def _mentions(decision: Decision, key: str) -> bool:
    return re.search(rf"""["'`]{key}\\?["'`]""", str(decision.prompt)) is not None


def _longer(message: Any, more: str) -> dict[str, Any]:
    return {"role": message.get("role"), "content": message_text(message) + more}


def _parts(
    agent: Agent, found: Findings, layers: Sequence[int], window: int, edited: int, seed: int, work: Analysis
) -> dict[str, Callable[[], Any]]:
    traces = found.traces
    some = [traces[i] for i in np.random.default_rng(seed).permutation(len(traces))[:edited]]
    return {
        "commitment": lambda: commitment_figures(traces, seed),
        "clusters": lambda: hidden_states.cluster_sentences(traces, seed),
        "attention": lambda: hidden_states.attention_at_switches(traces, seed),
        "readout": lambda: hidden_states.read_decisiveness(traces, seed),
        "decoding": lambda: hidden_states.read_action(traces, seed),
        "text_transplant": lambda: text_edits.transplant_text(
            pair_up(agent, traces, limit=edited, seed=seed), out=work.folder
        ),
        "sentence": lambda: text_edits.inject_sentence(agent, some, seed=seed, out=work.folder),
        "window_edits": lambda: _edits(agent, traces, layers, window, edited, seed, work),
    }


def _edits(
    agent: Agent, traces: Sequence[Trace], layers: Sequence[int], window: int, edited: int, seed: int, work: Analysis
) -> Edits:
    names = [trace.decision.trajectory for trace in traces]
    if len(set(names)) < 2:
        raise TooFew("Edits are chosen on some trajectories and reported on others. Add a second trajectory.")
    halves = [[traces[i] for i in half] for half in split(names, (1, 1), seed)]
    choosing, trials = (pair_up(agent, half, limit=edited, seed=seed) for half in halves)
    fitted = [halves[0][i] for i in np.random.default_rng(seed).permutation(len(halves[0]))[: 4 * edited]]
    directions = fit_directions(agent, fitted, layers, window=window, seed=seed, out=work.folder)
    how: dict[str, Any] = {"window": window, "out": work.folder}
    moved = window_edits.transplant_window(choosing, layers, **how).at(donor="other").redirected.value
    steered, random = window_edits.steer_window(
        choosing, directions, along=("action", "random"), **how
    ).redirected.value
    layer = layers[_best(moved)[0]]
    row, column = _best(steered - random)
    steering_layer, strength = layers[row], window_edits.STRENGTHS[column]
    return Edits(
        layer,
        steering_layer,
        strength,
        {name: len(directions[layer].subspace(name)) for name in window_edits.SUBSPACES},
        sorted({trace.decision.trajectory for trace in halves[0]}),
        window_edits.transplant_window(trials, layers, **how),
        window_edits.transplant_low_rank(trials, directions, **how),
        window_edits.steer_window(trials, directions, **how),
        window_edits.delete_sublayers(trials, layers, **how),
        text_edits.disown_reasoning(trials, out=work.folder),
        window_edits.steered_decisiveness(trials, directions, window_edits.STRENGTHS[-1], **how),
    )


def _best(scores: np.ndarray) -> tuple[int, ...]:
    """The highest cell, by layer first. Ties go to the layer nearest the middle, then to the lower strength."""
    cells = list(np.ndindex(scores.shape))
    return max(cells, key=lambda cell: (np.nan_to_num(scores[cell], nan=-2), -abs(cell[0] - len(scores) // 2)))


def _records(found: Findings) -> Iterable[tuple[Decision, dict[str, Any]]]:
    for trace in found.traces:
        yield trace.decision, {name: getattr(trace, name) for name in ("cuts", "tokens", "probabilities", "commitment")}
    for one in found.skipped:
        yield one.decision, {"skipped": one.reason}
