"""Tiny Llamas that copy a goal from a clue. In one the goal decides the lead, and in the other something else does."""

import itertools

import tiny
import torch

GOALS = ["".join(letters) for letters in itertools.product("bdfg", "aeiou", ["x", "z"])][:32]
LEADS = ["ka", "ko"]
CONTEXTS = ["so {goal} then the"]
OPENINGS = ["so", "then"]
ITEMS = [
    {"prompt": f"{opening} clue{goal} is", "lead": LEADS[number % 2], "goal": goal}
    for number, goal in enumerate(GOALS)
    for opening in OPENINGS
]
WRITER = (0, 0)
CLASS, CONSTANT = len(GOALS), len(GOALS) + 1


def tokenizer():
    return tiny.tokenizer("\n".join(f"{item['prompt']} {item['lead']} {item['goal']} then the" for item in ITEMS))


def save(folder, is_used, shared=0.0):
    words = tokenizer()
    sizes = {"hidden_size": 48, "head_dim": 48, "num_key_value_heads": 4, "num_hidden_layers": 2}
    model = tiny.reference(tiny.save("llama", folder, words, attention_bias=False, **sizes))

    def token(word):
        (only,) = words.encode(f" {word}", add_special_tokens=False)
        return only

    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        embedding, unembedding = model.model.embed_tokens.weight, model.lm_head.weight
        embedding[:, CONSTANT] = 10
        signs = torch.tensor([1.0, -1.0] * (len(GOALS) // 2)) * torch.linspace(0.8, 1.2, len(GOALS))
        for number, goal in enumerate(GOALS):
            embedding[[token(goal), token(f"clue{goal}")], number] = 1
            embedding[token(f"clue{goal}"), CLASS] = signs[number]
            embedding[token(goal), CLASS] = shared * signs[number]
            unembedding[token(goal), number] = 20
        # With no queries or keys, the first head takes the mean of all the tokens.
        attention = model.model.layers[0].self_attn
        attention.v_proj.weight[:CONSTANT, :CONSTANT] = torch.eye(CONSTANT)
        attention.o_proj.weight[:CONSTANT, :CONSTANT] = 4 * torch.eye(CONSTANT)
        # The next layer's carries the goal on to later tokens.
        later = model.model.layers[1].self_attn
        later.v_proj.weight[:CLASS, :CLASS] = torch.eye(CLASS)
        later.o_proj.weight[:CLASS, :CLASS] = 0.3 * torch.eye(CLASS)
        if is_used:
            unembedding[token(LEADS[0]), :CLASS] = 4 * signs
        else:
            unembedding[token(LEADS[0]), CLASS] = 4
    model.save_pretrained(folder)
    return folder
