"""Each method beside plain PyTorch hooks on a Hugging Face model that TransformerLens has never touched."""

import re
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

import mechplan as mp

BASES = [[1, 40, 77, 9, 130, 52, 200, 31, 66], [1, 23, 180, 91, 12, 250, 44]]
DONORS = [[1, 40, 77, 150, 130, 52, 200, 31, 66], [1, 23, 5, 91, 12, 250, 44]]
ANSWERS = [(11, 222), (140, 37)]  # the base's, and the donor's
POSITIONS = [-6, -5, -3, -1]
PAIRS = mp.Pairs(BASES, DONORS, *zip(*ANSWERS, strict=True))
OUTPUT = re.compile(r"(o_proj|out_proj|c_proj|dense|Wo|output)$")
MIXER = re.compile("Attention|Mixer|DeltaNet|ShortConv|RecurrentBlock|BertSelfOutput")


class Plain:
    """One pair on the untouched model. A hook maps a module's first input to a new one."""

    def __init__(self, model, pair):
        self.model = model
        self.base, self.donor, self.answers = BASES[pair], DONORS[pair], ANSWERS[pair]
        config = model.config.get_text_config()
        lists = (module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
        self.layers = list(next((found for found in lists if len(found) == config.num_hidden_layers), []))
        counts = getattr(config, "num_attention_heads_per_layer", None)
        self.counts = counts or [getattr(config, "num_attention_heads", 0)] * len(self.layers)
        self.mixers = []  # the output projections of all that moves information between positions
        self.heads = {}  # those of attention, by layer
        for number, layer in enumerate(self.layers):
            for module in (module for module in layer.modules() if MIXER.search(type(module).__name__)):
                for name, child in module.named_children():
                    if OUTPUT.match(name) and hasattr(child, "weight"):
                        self.mixers.append(child)
                        if re.search("Attention|Bert", type(module).__name__) and self.counts[number]:
                            self.heads[number] = child
            if config.model_type == "jetmoe":
                self.heads[number] = _before_reducing(layer.self_attention.experts)
                self.mixers.append(self.heads[number])

    def logits(self, tokens, hooks=()):
        with ExitStack() as stack:
            for module, fn in hooks:
                stack.enter_context(module.register_forward_pre_hook(partial(_on_input, fn), with_kwargs=True))
            return self.model(torch.tensor([tokens]), use_cache=False).logits[0, -1]

    def score(self, hooks=(), tokens=None):
        scores = self.logits(tokens or self.base, hooks)
        return scores[self.answers[1]] - scores[self.answers[0]]

    def inputs(self, tokens, modules):
        seen = {}
        self.logits(tokens, [(module, partial(seen.setdefault, module)) for module in modules])
        return {module: x.detach() for module, x in seen.items()}

    def cut(self, layer, z):
        return z.reshape(len(self.base), self.counts[layer], -1)

    def by_head(self, fn):
        """`fn(layer, head)` on a grid, with NaN where there is no such head."""
        found = np.full((len(self.layers), max(self.counts)), np.nan)
        for layer in self.heads:
            found[layer, : self.counts[layer]] = [float(fn(layer, one)) for one in range(self.counts[layer])]
        return found

    def head_patches(self, frozen=()):
        donor = self.inputs(self.donor, self.heads.values())

        def patch(layer, one, z):
            new = self.cut(layer, z).clone()
            new[:, one] = self.cut(layer, donor[self.heads[layer]])[:, one]
            return new.view(z.shape)

        return self.by_head(lambda layer, one: self.score([*frozen, (self.heads[layer], partial(patch, layer, one))]))

    def gradients(self, direct=False):
        """For each layer with heads, their outputs and the score's gradient there. `direct` passes no weights."""
        seen = {}

        def watch(layer, z):
            seen[layer] = z.detach().requires_grad_() if direct else z
            return seen[layer]

        inside = (module for layer in self.layers for module in layer.modules())
        weighted = [module for module in inside if any(weight.ndim > 1 for weight in module.parameters(False))]
        hooks = [(module, torch.Tensor.detach) for module in weighted if direct]
        with torch.enable_grad():
            score = self.score([*hooks, *((module, partial(watch, layer)) for layer, module in self.heads.items())])
            slopes = torch.autograd.grad(score, list(seen.values()))
        return {layer: (z.detach(), slope) for (layer, z), slope in zip(seen.items(), slopes, strict=True)}

    def estimates(self, direct=False):
        donor = self.inputs(self.donor, self.heads.values())
        terms = {i: (donor[self.heads[i]] - z) * slope for i, (z, slope) in self.gradients(direct).items()}
        return self.by_head(lambda layer, one: self.cut(layer, terms[layer])[:, one].sum())


def _before_reducing(experts):
    """JetMoE's heads go to a method, which takes no hook."""
    if not hasattr(experts, "heads"):
        experts.heads = torch.nn.Identity()
        reduce = experts.reduce
        experts.reduce = lambda z, *rest: reduce(experts.heads(z), *rest)
    return experts.heads


def _on_input(fn, module, args, kwargs):
    if args:
        return (fn(args[0]), *args[1:]), kwargs
    return args, {**kwargs, "hidden_states": fn(kwargs["hidden_states"])}


class HeldScales(TorchFunctionMode):
    """Gradients treat a norm's scale as a constant, and pass through a soft cap."""

    def __torch_function__(self, fn, types, args=(), kwargs=None):
        name, kwargs = getattr(fn, "__name__", ""), kwargs or {}
        found = fn(*args, **kwargs)
        if name == "rsqrt" or (name == "pow" and isinstance(args[1], float) and args[1] == -0.5):
            return found.detach()
        if name == "tanh":
            return found.detach() + (args[0] - args[0].detach())
        if name in ("layer_norm", "rms_norm"):
            x = args[0] - args[0].mean(-1, keepdim=True) * (name == "layer_norm")
            gain = kwargs.get("weight", args[2] if len(args) > 2 else None)
            linear = x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt().detach() * (1 if gain is None else gain)
            return found.detach() + (linear - linear.detach())
        return found


def _each(plains, fn):
    with torch.no_grad():
        return np.stack([np.asarray(fn(plain), dtype=float) for plain in plains], axis=-1)


def heads(model, plains):
    yield mp.patch_heads(model, PAIRS).values, _each(plains, Plain.head_patches)


def residual(model, plains):
    def sweep(plain):
        donor = plain.inputs(plain.donor, plain.layers)

        def patch(layer, position, x):
            new = x.clone()
            new[:, position] = donor[layer][:, position]
            return new

        return [[plain.score([(x, partial(patch, x, position))]) for position in POSITIONS] for x in plain.layers]

    yield mp.patch_residual(model, PAIRS, positions=POSITIONS).values, _each(plains, sweep)


def paths(model, plains):
    def sweep(plain):
        base = plain.inputs(plain.base, plain.mixers)
        return plain.head_patches([(module, lambda _, held=held: held) for module, held in base.items()])

    yield mp.patch_paths(model, PAIRS, receivers=mp.logits()).values, _each(plains, sweep)


def attribution(model, plains):
    def direct(plain):
        with HeldScales():
            found = plain.gradients(direct=True)
        return plain.by_head(lambda layer, one: plain.cut(layer, found[layer][0] * found[layer][1])[:, one].sum())

    estimated = mp.attribute_heads(model, PAIRS, method="patching")
    yield estimated.values - estimated.base, _each(plains, Plain.estimates)
    yield mp.attribute_heads(model, PAIRS, within="base").values, _each(plains, direct)


def edges(model, plains):
    """To first order, a head's edges add up to its whole effect, and the one to the logits is its direct effect."""
    scores = mp.score_edges(model, PAIRS, steps=1)
    changes = (scores.values - scores.base).sel(sender=[name for name in scores.values.sender.values if "." in name])
    whole, direct = (_each(plains, partial(Plain.estimates, direct=direct)) for direct in (False, True))
    yield changes.sum("receiver"), whole.reshape(-1, len(plains))
    yield changes.sel(receiver="logits"), direct.reshape(-1, len(plains))


def generation(model, plains):
    vector = torch.randn(model.cfg.d_model, generator=torch.Generator().manual_seed(0))
    samples = mp.Run(model, PAIRS.base).edit(mp.steer(mp.resid(1), vector, 0.5)).generate(mp.Sampling(max_tokens=5))
    for plain, (sample,) in zip(plains, samples, strict=True):
        tokens = list(plain.base)
        with torch.no_grad():
            for _ in sample.tokens:
                tokens.append(int(plain.logits(tokens, [(plain.layers[1], lambda x: x + 0.5 * vector)]).argmax()))
        assert sample.tokens or sample.finished
        yield np.array(sample.tokens), np.array(tokens[len(plain.base) :])


METHODS = {method.__name__: method for method in (heads, residual, paths, attribution, edges, generation)}


def verdict(method, model, reference):
    """ "right", or the reason for a refusal. A wrong value is an AssertionError."""
    try:
        for found, expected in METHODS[method](model, [Plain(reference, pair) for pair in range(len(BASES))]):
            spread = np.nanstd(expected) if expected.size and method != "generation" else 0
            assert spread > 0 or method == "generation", "a model without effects would test nothing"
            np.testing.assert_allclose(found, expected, atol=2e-3 * spread + 1e-6, rtol=0)
    except mp.InputError as refusal:
        return str(refusal)
    return "right"
