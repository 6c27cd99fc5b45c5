"""Tokenizers that give no offsets, and those that know no words."""

import re
import shutil

import pytest
import tiny
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers
from transformer_lens.model_bridge import TransformerBridge

import mechplan as mp
from mechplan.core.encoder import Encoder, reads_text
from mechplan.core.offsets import derived_offsets

BYTE_PAIRS = tiny.tokenizer(tiny.TEXT + " 猫が café naïve")
WORD = r"\w+|[^\w\s]"


class Words(hf.PreTrainedTokenizer):
    """A toy's tokenizer, as people write them. It lowers the case, and decodes with spaces between all tokens."""

    def __init__(self, text=tiny.TEXT):
        self.words = ["<unk>", "<s>", *sorted(set(self._tokenize(text)))]
        super().__init__(unk_token="<unk>", bos_token="<s>")

    @property
    def vocab_size(self):
        return len(self.words)

    def get_vocab(self):
        return {word: number for number, word in enumerate(self.words)}

    def _tokenize(self, text):
        return re.findall(WORD, text.lower())

    def _convert_token_to_id(self, token):
        return self.get_vocab().get(token, 0)

    def _convert_id_to_token(self, index):
        return self.words[index]


@given(st.lists(st.sampled_from([*re.findall(r" ?\w+", tiny.TEXT), *" \n,é猫が🙂", "<s>", " café"]), min_size=1))
def test_derived_offsets_are_a_fast_tokenizers_own(parts):
    text = "".join(parts)
    found = BYTE_PAIRS(text, add_special_tokens=False, return_offsets_mapping=True)
    assert list(derived_offsets(BYTE_PAIRS, text, found["input_ids"])) == found["offset_mapping"]


@given(st.text("ab é猫🙂\n", min_size=1))
def test_each_byte_covers_its_character(text):
    expected = [(i, i + 1) for i, character in enumerate(text) for _ in character.encode()]
    assert list(Encoder(hf.ByT5Tokenizer(), False).encode(text)[1]) == expected


@given(st.lists(st.sampled_from([" John", "  cat", "\nThe", ",", ".", " bobcat", " zebra", " ?"]), min_size=1))
def test_words_are_found_through_case_spacing_and_unknown_words(parts):
    text = "".join(parts)
    assert list(Encoder(Words(), False).encode(text)[1]) == [match.span() for match in re.finditer(WORD, text)]


@pytest.mark.parametrize("family", ["GPT2", "GPTNeoX", "Llama", "Qwen2", "Gemma", "Cohere", "Bert", "T5"])
def test_a_familys_tokenizer_without_its_files_reads_no_text(family):
    assert not reads_text(getattr(hf, f"{family}Tokenizer")())


@pytest.mark.parametrize("words", [["a", "b"], ["(", ")"], ["<a>", "<b>"]])
def test_a_toys_few_words_are_enough(words):
    inner = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["<unk>", *words])}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=inner, unk_token="<unk>")
    assert Encoder(tokenizer, False).encode(" ".join(words))[0] == (1, 2)


@pytest.mark.parametrize("boot", [mp.load, TransformerBridge.boot_transformers])
def test_a_folder_without_tokenizer_files_refuses_text_and_runs_ids(boot, tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder("gpt2"), tmp_path / "model", ignore=shutil.ignore_patterns("tok*", "chat*"))
    model = boot(str(folder), device="cpu")
    with pytest.raises(mp.InputError, match="no tokenizer.*tokenizer.json.*vocab.json"):
        mp.Run(model, ["When John"])
    expected = tiny.reference(folder)(torch.tensor([[5, 6, 7]])).logits[:, -1:]
    torch.testing.assert_close(mp.Run(model, [[5, 6, 7]])[mp.logits()], expected, atol=1e-4, rtol=0)
