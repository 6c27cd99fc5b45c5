"""Edge patching written out on a plain Hugging Face model: every receiver rebuilds its own residual stream."""

import tiny
import torch


def score(model, graph, base, donor, answers, cut):
    """The second answer's logit minus the first's. `cut[sender, receiver]` is the donor's share of an edge."""
    layers, width = model.model.layers, model.model.layers[0].self_attn.head_dim
    gemma = hasattr(layers[0], "pre_feedforward_layernorm")
    seen, theirs = {}, {}

    def mixed(sender, receiver):
        share = cut[graph.senders.index(sender), graph.receivers.index(receiver)]
        return seen[sender] + share * (theirs[sender] - seen[sender])

    def stream(receiver, attentions, mlps):
        total = mixed("input", receiver) + sum(mixed(f"mlp {i}", receiver) for i in range(mlps))
        for i in range(attentions):
            z = torch.cat([mixed(f"{i}.{one}", receiver) for one in range(graph.heads)], dim=-1)
            out = layers[i].self_attn.o_proj.forward(z)
            total = total + (layers[i].post_attention_layernorm.forward(out) if gemma else out)
        return total

    def project(i, letter, module, out):
        names = [f"{i}.{one} {letter}" for one in range(out.shape[-1] // width)]
        whole = [module.forward(layers[i].input_layernorm.forward(stream(name, i, i))) for name in names]
        return torch.cat([x[..., one * width : (one + 1) * width] for one, x in enumerate(whole)], dim=-1)

    def note_heads(i, z):
        seen.update({f"{i}.{one}": part for one, part in enumerate(z.split(width, dim=-1))})

    hooks = [layers[0].register_forward_pre_hook(lambda _, x: seen.update(input=x[0]))]
    for i, layer in enumerate(layers):
        last = layer.post_feedforward_layernorm if gemma else layer.mlp
        hooks.append(layer.self_attn.o_proj.register_forward_pre_hook(lambda _, x, i=i: note_heads(i, x[0])))
        hooks.append(last.register_forward_hook(lambda _, x, out, i=i: seen.update({f"mlp {i}": out})))
    model(torch.tensor([donor]))
    theirs.update(seen)
    for i, layer in enumerate(layers):
        for letter in "qkv":
            linear = getattr(layer.self_attn, f"{letter}_proj")
            hooks.append(linear.register_forward_hook(lambda m, x, out, i=i, s=letter: project(i, s, m, out)))
        norm = layer.pre_feedforward_layernorm if gemma else layer.post_attention_layernorm
        hooks.append(norm.register_forward_pre_hook(lambda _, x, i=i: stream(f"mlp {i}", i + 1, i)))
    hooks.append(model.model.norm.register_forward_pre_hook(lambda _, x: stream("logits", len(layers), len(layers))))
    logits = model(torch.tensor([base])).logits[0, -1]
    for hook in hooks:
        hook.remove()
    return logits[answers[1]] - logits[answers[0]]


def near_pairs(**changes):
    """Pairs whose source lies inside the last token's sliding window, so that layer 0's heads carry it."""
    cut = [[" ".join([*text.split()[:-3], "to"]) for text in side] for side in (tiny.BASES, tiny.DONORS)]
    return tiny.pairs(base=cut[0], donor=cut[1], **changes)
