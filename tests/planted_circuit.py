"""A tiny Llama in which one head alone moves information, and pairs on which that head decides the answer."""

import json

import tiny
import torch

import mechplan as mp

HEAD = [1, 2]
NAMES = ["John", "Mary", "Tom", "James", "Dan", "Sid"]


def save(folder):
    """Writes the model, and `pairs.jsonl` beside it."""
    model = tiny.reference(tiny.save("llama", folder, attention_bias=False))
    with torch.no_grad():
        for number, layer in enumerate(model.model.layers):
            layer.mlp.down_proj.weight.zero_()
            for one, weights in enumerate(layer.self_attn.o_proj.weight.chunk(4, dim=1)):
                weights *= [number, one] == HEAD
    model.save_pretrained(folder)
    words = tiny.tokenizer()
    texts = [
        [f"{start} {name} gave the bag to" for name in (first, second)]
        for start in ("When", "After the cat sat,", "Then Dan and")
        for i, first in enumerate(NAMES)
        for second in NAMES[i + 1 :]
    ]
    names = [words.encode(f" {name}", add_special_tokens=False)[0] for name in NAMES]
    rows = []
    for base, donor in texts:
        with torch.no_grad():
            logits = model(torch.tensor([[1, *words.encode(text)] for text in (base, donor)])).logits[:, -1, names]
        falls, *_, rises = (f" {NAMES[i]}" for i in (logits[1] - logits[0]).argsort())
        rows.append(json.dumps({"base": base, "donor": donor, "base_answer": falls, "donor_answer": rises}))
    (folder / "pairs.jsonl").write_text("\n".join(rows))
    return folder


def load(folder):
    return mp.load(folder, device="cpu"), mp.Pairs.read(folder / "pairs.jsonl")
