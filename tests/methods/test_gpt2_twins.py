"""Twins of the tests on GPT-2 that need an outside file: our own pairs, against plain Hugging Face hooks."""

import copy
from contextlib import ExitStack

import hooked
import numpy as np
import pytest
import torch
import transformers as hf

import mechplan as mp

pytestmark = pytest.mark.slow

PAIRS = mp.ioi_pairs(3)
INHIBITING = [(8, 6), (8, 10), (7, 9), (7, 3)]
MOVING = [(9, 9), (9, 6), (10, 0)]
WIDTH = 768
ALL = slice(None)


def columns(head, part=0):
    """A head's columns in a projection's input or output. Queries, keys and values are parts 0, 1 and 2."""
    return slice(part * WIDTH + head * 64, part * WIDTH + (head + 1) * 64)


class Pair:
    """One pair on Hugging Face's GPT-2. A place is (kind, layer), and a patch (kind, layer, index, a pass)."""

    def __init__(self, model, words, base, donor):
        self.model = model
        self.tokens, others = (words.encode("<|endoftext|>" + row.content) for row in (base, donor))
        (self.source,) = np.flatnonzero(np.array(self.tokens) != others).tolist()
        self.answers = [words.encode(base.columns[name])[0] for name in ("donor_answer", "base_answer")]
        self.base = self.run()
        self.donor = self.run(tokens=others)

    @torch.no_grad()
    def run(self, patches=(), tokens=None):
        seen = {}

        def visit(place, x):
            x = x.clone()
            for *where, index, other in patches:
                if tuple(where) == place:
                    x[0][index] = other[place][index]
            seen[place] = x[0]
            return x

        def before(module, *place):
            return module.register_forward_pre_hook(lambda _, given: (visit(place, given[0]), *given[1:]))

        def after(module, *place):
            return module.register_forward_hook(lambda _, given, x: visit(place, x))

        body = self.model.transformer
        with ExitStack() as hooks:
            hooks.enter_context(before(body.ln_f, "final", 12))
            for layer, block in enumerate(body.h):
                hooks.enter_context(before(block, "resid", layer))
                hooks.enter_context(after(block.attn.c_attn, "qkv", layer))
                hooks.enter_context(before(block.attn.c_proj, "z", layer))
                hooks.enter_context(after(block.mlp, "mlp", layer))
            output = body(torch.tensor([tokens or self.tokens]), output_attentions=True)
        logits = self.model.lm_head.weight[self.answers] @ output.last_hidden_state[0, -1]
        return seen | {"score": float(logits[0] - logits[1]), "attention": torch.cat(output.attentions)}

    def score(self, patches):
        return self.run(patches)["score"]

    def path(self, sender, receivers=(), position=-1, held=("z",)):
        """Wang et al.'s two stages, from a head to some queries, or with none to the logits."""
        frozen = [(kind, layer, ALL, self.base) for kind in held for layer in range(12)]
        first = self.run([*frozen, ("z", sender[0], (position, columns(sender[1])), self.donor)])
        queries = [("qkv", layer, (position, columns(head)), first) for layer, head in receivers]
        return self.score(queries) if receivers else first["score"]


@pytest.fixture(scope="module")
def plain():
    name = "openai-community/gpt2"
    model = hf.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager").eval()
    words = hf.AutoTokenizer.from_pretrained(name)
    return [Pair(model, words, *rows) for rows in zip(PAIRS.base.rows, PAIRS.donor.rows, strict=True)]


def effect(plain, score):
    return sum(score(one) - one.base["score"] for one in plain) / sum(x.donor["score"] - x.base["score"] for x in plain)


def at_the_target(heads, seen):
    return [("z", layer, (-1, columns(head)), seen) for layer, head in heads]


def strictly(pair):
    patches = []
    for layer in (7, 8):
        seen = pair.run([("qkv", layer, (pair.source, slice(WIDTH, None)), pair.donor)])
        patches += at_the_target([one for one in INHIBITING if one[0] == layer], seen)
    return pair.score(patches)


@pytest.fixture(scope="module")
def by_hooks(plain):
    def at_source(layer):
        return effect(plain, lambda pair: pair.score([("resid", layer, pair.source, pair.donor)]))

    def at_target(layer):
        return effect(plain, lambda pair: pair.score([("resid", layer, -1, pair.donor)]))

    def of_head(head):
        return effect(plain, lambda pair: pair.score([("z", 8, (ALL, columns(head)), pair.donor)]))

    simple = effect(plain, lambda pair: pair.score(at_the_target(INHIBITING, pair.donor)))
    return [at_source(7), at_source(9), at_target(7), at_target(9), simple, effect(plain, strictly), of_head(6)]


@pytest.mark.parametrize("kind", ["bridge", "hooked"])
def test_the_handoff_and_head_patching(kind, request, plain, by_hooks):
    model = hooked.gpt2() if kind == "hooked" else request.getfixturevalue("gpt2")
    found = mp.find_handoff(model, PAIRS, heads=INHIBITING)
    heads = mp.patch_heads(model, PAIRS, layers=[8])
    curves = [curve[layer] for curve in (found.source_effect, found.target_effect) for layer in (7, 9)]
    ours = [*curves, found.effects["simple"], found.effects["strict"], heads.effect.sel(layer=8, head=6)]
    np.testing.assert_allclose(ours, by_hooks, atol=1e-3)
    np.testing.assert_allclose(heads.base, [pair.base["score"] for pair in plain], atol=1e-3)
    assert (found.handoff_layer, found.executor) == (9, "fast") and found.effects["simple"] > 0.7


@pytest.mark.parametrize(("sender", "receivers"), [((9, 9), []), ((10, 7), []), ((8, 6), MOVING)])
def test_paths(sender, receivers, gpt2, plain):
    ends = [mp.query(*one) for one in receivers] or mp.logits()
    found = mp.patch_paths(gpt2, PAIRS, senders=mp.head(*sender), receivers=ends, position="target")
    np.testing.assert_allclose(found.values.squeeze(), [pair.path(sender, receivers) for pair in plain], atol=1e-3)
    assert abs(found.effect) > 0.03


def test_the_direct_edge(gpt2, plain):
    found = mp.patch_paths(gpt2, PAIRS[:1], senders=mp.head(8, 6), receivers=mp.query, direct=True)
    expected = [plain[0].path((8, 6), [one], ALL, held=("z", "mlp")) for one in MOVING]
    np.testing.assert_allclose([found.values.values[(*one, 0)] for one in MOVING], expected, atol=1e-3)
    assert found.effect.sel(layer=9, head=9) > 0.02


@torch.no_grad()
def written(pair, layer, head):
    """What a head adds to the score in the base, with the final norm's scale held. Folding takes out its bias."""
    body = pair.model.transformer
    attention = body.h[layer].attn
    mixed = pair.base["z", layer][-1, columns(head)] - attention.c_attn.bias[columns(head, 2)]
    mixed -= body.h[layer].ln_1.bias @ attention.c_attn.weight[:, columns(head, 2)]
    output = mixed @ attention.c_proj.weight[columns(head)]
    scale = (pair.base["final", 12][-1].var(unbiased=False) + body.ln_f.eps).sqrt()
    donors, bases = pair.model.lm_head.weight[pair.answers] @ ((output - output.mean()) / scale * body.ln_f.weight)
    return float(donors - bases)


def test_attribution_on_folded_weights(gpt2, plain):
    folded = hooked.gpt2() if hooked.AVAILABLE else copy.deepcopy(gpt2)
    if not hooked.AVAILABLE:
        folded.enable_compatibility_mode(disable_warnings=True)
    logits = mp.attribute_heads(folded, PAIRS, within="base").values.values
    for head in [*MOVING, (10, 7), (11, 10)]:
        np.testing.assert_allclose(logits[head], [written(pair, *head) for pair in plain], atol=0.01)
    assert logits[9, 9].mean() < -1
    attention = mp.attribute_heads(gpt2, PAIRS, method="attention").effect.values
    expected = np.mean([pair.base["attention"][:, :, -1, pair.source] for pair in plain], axis=0)
    np.testing.assert_allclose(attention, expected, atol=1e-3)
