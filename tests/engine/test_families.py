"""Every decoder family, by every method, beside plain hooks. With --full, it checks the table in the docs too."""

import re
from pathlib import Path

import families
import family_oracle
import pytest
import tiny

import mechplan as mp

PAGE = Path(__file__).parents[2] / "docs" / "families.md"
# One of each kind that a method has to treat in its own way.
SAMPLE = "bloom cohere deepseek_v3 falcon_h1 gemma4_text gptj granite jamba mamba olmo2 openai-gpt opt"
on_4 = pytest.mark.skipif(families.ON_3, reason="the table is for TransformerLens 4")


def documented():
    """For each family, whether the page says that each method is right."""
    rows = [line.strip("| ").split(" | ") for line in PAGE.read_text().splitlines() if line.startswith("| `")]
    width = len(family_oracle.METHODS)
    rows = [row for row in rows if set(row[1 : 1 + width]) <= {"right", "refused"} and len(row) > width]
    return {name: row[1 : 1 + width] for row in rows for name in re.findall("`(.+?)`", row[0])}


@on_4
def test_the_table_has_every_family_and_most_cells_are_right():
    table = documented()
    cells = [cell for row in table.values() for cell in row]
    assert sorted(table) == families.NAMES and len(table) >= 60
    assert cells.count("right") >= 0.8 * len(cells)
    assert f"{cells.count('right')} of its {len(cells)} cells" in PAGE.read_text()


@on_4
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::mechplan.MechplanWarning")
@pytest.mark.parametrize(
    "name",
    [name if name in SAMPLE.split() else pytest.param(name, marks=pytest.mark.acceptance) for name in families.NAMES],
)
def test_a_family_is_right_or_refused_as_the_table_says(name, tmp_path):
    folder = families.save(name, tmp_path)
    model = mp.load(folder, device="cpu")
    verdicts = [family_oracle.verdict(method, model, tiny.reference(folder)) for method in family_oracle.METHODS]
    assert ["right" if verdict == "right" else "refused" for verdict in verdicts] == documented()[name], verdicts


@pytest.mark.skipif(not families.ON_3, reason="later bridges have these right")
@pytest.mark.parametrize("name", ["cohere", "openai-gpt"])
def test_a_bridge_that_changes_its_model_is_refused(name, tmp_path):
    with pytest.raises(mp.InputError, match="other logits.*upgrade TransformerLens"):
        mp.load(families.save(name, tmp_path))


@pytest.mark.parametrize("method", family_oracle.METHODS)
def test_the_comparison_fails_on_other_weights(method, tiny_model, tiny_folder):
    reference = tiny.reference(tiny_folder("llama"))
    assert family_oracle.verdict(method, tiny_model("llama"), reference) == "right"
    reference.model.layers[1].self_attn.o_proj.weight.data *= -1
    with pytest.raises(AssertionError):
        family_oracle.verdict(method, tiny_model("llama"), reference)
