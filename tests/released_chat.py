"""Folders that version 0.1.0 wrote for chat prompts, under templates whose tokens have since been corrected.

To write them, run that version's code: python tests/released_chat.py. They use the inputs of `released.py`.
"""

import contextlib
import datetime
import shutil
import tempfile
import zipfile
from pathlib import Path

import chat_templates as templates
import released

import mechplan as mp

ARCHIVES = released.SETS.parent / "released-chat"
WRITTEN_ON = datetime.date(2026, 12, 25)


def chat_pairs():
    plain = mp.Pairs.read("pairs.jsonl")[:6]
    sides = [[[{"role": "user", "content": row.content}] for row in side.rows] for side in (plain.base, plain.donor)]
    return mp.Pairs(*sides, *([row.columns[name] for row in plain.base.rows] for name in plain.base.rows[0].columns))


def sweep(out, seed=0):
    run = mp.Run(mp.load("writer", device="cpu"), chat_pairs().base).branch(-3, " to")
    run.sweep(lambda i: mp.patch(mp.mlp_out(i), 0.5), {"layer": range(3)}, mp.logit_diff(), out=out, seed=seed)


def positions(out):
    mp.patch_residual(mp.load("writer", device="cpu"), chat_pairs()[:2], layers=[1], out=out)


def probes(out):
    rows = [[{"role": "user", "content": f"Message {number}"}] for number in range(30)]
    mp.sweep_probes(mp.Run(mp.load("writer", device="cpu"), rows), [0, 1] * 15, layers=[1], out=out)


def handoff(out):
    mp.find_handoff(mp.load("writer", device="cpu"), chat_pairs(), heads=[(1, 2)], force=True, out=out)


def command(line):
    def run(out):
        assert released.command(*line.split(), "--device", "cpu", "--out", out) == 0

    return run


CASES = {
    "sweep": (templates.NO_FIRST_TOKEN, sweep),
    "dated": (templates.DATED, sweep),
    "positions": (templates.NO_FIRST_TOKEN, positions),
    "probes": (templates.NO_FIRST_TOKEN, probes),
    "unchanged": (templates.NO_DEVELOPER, sweep),
    "handoff": (templates.NO_FIRST_TOKEN, handoff),
    "reasoning": (templates.NO_FIRST_TOKEN, command(released.COMMANDS["reasoning"])),
    "belief": (templates.NO_FIRST_TOKEN, command(released.COMMANDS["belief"])),
    "memory": (templates.NATIVE_TOOLS, command(released.COMMANDS["memory"])),
    "probe": (templates.NO_FIRST_TOKEN, command("probe --model agent --limit 6 --target tool_call --no-cache")),
}


def prepare(case):
    """Puts the inputs in the working folder, and gives their models the case's template."""
    with zipfile.ZipFile(released.SETS / "0.1.0" / "inputs.zip") as inputs:
        inputs.extractall()
    for model in ("writer", "agent"):
        Path(model, "chat_template.jinja").write_text(CASES[case][0])
    return CASES[case][1]


if __name__ == "__main__":
    print(f"Writing with {Path(mp.__file__).parent}. Set WRITTEN_ON to {datetime.date.today()}.")
    ARCHIVES.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
        for name in CASES:
            prepare(name)("saved")
            Path("saved", "report.html").unlink()
            shutil.make_archive(str(ARCHIVES / name), "zip", "saved")
            shutil.rmtree("saved")
