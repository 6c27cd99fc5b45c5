"""What the reasoners read and write: their phrases, their tokenizer, and the lessons that they learn from.

A trace says where the agent is, muses on random moves, settles on a move in one planted sentence, and ends with
twelve tokens that never change. So the window's text says nothing of the move, and only its activations can.
"""

from __future__ import annotations

import random
import re
from dataclasses import dataclass, field

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from mechplan.organisms.training import BOS, EOS, IGNORED, PAD, UNKNOWN
from mechplan.studies.agents.environment import Planner
from mechplan.studies.agents.formats import PRESETS
from mechplan.studies.agents.grid import MOVES, REQUEST, RULES, DoorKey, State
from mechplan.studies.agents.questions import questions
from mechplan.studies.agents.sentences import DISOWNING, NEUTRAL, URGING

FORMAT = PRESETS["think"]
OPENING, ENDING = "\n" + FORMAT.opening, '"\n}'
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}{{ '\\n<think>\\n' }}"
PLACE, MUSING = "I am at {}.", " Perhaps I could go {}."
SETTLING, WHIM = " So I will go", " On a whim, I will go"
ASIDE = " The walls have not moved."
CODA = (
    " That",
    " much",
    " stands.",
    " Nothing",
    " else",
    " needs",
    " checking.",
    " Now",
    " comes",
    " my",
    " final",
    " word.",
)
WHIM_RATE = 0.25
LEAN = 0.4  # before the planted sentence, a forced answer is the last move mentioned this often, and else any
QUESTIONS = 14


def planted(reasoning: str) -> tuple[int, int] | None:
    """The characters of the sentence in which a trace settles on its move."""
    found = re.search(rf"({SETTLING}|{WHIM}) [A-Z]+\.", reasoning)
    return found.span() if found else None


def is_whim(reasoning: str) -> bool:
    """Whether a trace's move is a planted bad one: drawn at random from those that are on no shortest path."""
    return WHIM in reasoning


@dataclass
class Lesson:
    """A trace and its branches as one row. A token sees the trunk before its branch's cut, and its own branch."""

    state: State
    move: str = ""
    opened: int = 0  # the tokens before the reasoning
    closed: int = 0  # and before the suffix
    settling: int = 0  # the token that the planted move follows
    pieces: list[str] = field(default_factory=list)
    labels: list[str | None] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    branches: list[int] = field(default_factory=list)
    cuts: list[int] = field(default_factory=list)

    def say(self, *pieces: str, taught: bool = True) -> None:
        for piece in pieces:
            if taught:
                self.labels[-1] = piece
            self._add(piece, len(self.pieces), 0, 0)

    def branch(self, cut: int, pieces: list[str], label: str) -> None:
        number = len(self.pieces)
        for offset, piece in enumerate(pieces):
            self._add(piece, cut + offset, number, cut)
        self.labels[-1] = label

    def _add(self, piece: str, position: int, branch: int, cut: int) -> None:
        self.pieces.append(piece)
        self.labels.append(None)
        self.positions.append(position)
        self.branches.append(branch)
        self.cuts.append(cut)


class Script:
    """The default grid's lessons, drawn at random."""

    def __init__(self, seed: int = 0):
        self.grid, self.random = DoorKey(), random.Random(seed)
        planner = Planner(self.grid)
        self.best = {state: planner.best(state) for state in planner.states if planner.best(state)}
        self.states = list(self.best)
        self.lines = {state: self._lines(state) for state in self.states}
        self.facts = {x: [(FORMAT.asking(q.text), q.truth) for q in questions(self.grid, x)] for x in self.states}
        self.tokenizer = self._tokenizer()
        self.vocabulary = self.tokenizer.get_vocab()

    def ids(self, pieces: list[str] | list[str | None]) -> list[int]:
        return [IGNORED if piece is None else self.vocabulary[piece] for piece in pieces]

    def lesson(self, swapped: bool) -> Lesson:
        """A `swapped` lesson will have another's window, so only its own answer comes after that."""
        lesson = Lesson(self.random.choice(self.states))
        lesson.say(BOS, RULES, *self._seen(lesson.state), REQUEST, OPENING, taught=False)
        leans = self._reason(lesson)
        lesson.say(FORMAT.suffix, lesson.move, ENDING, EOS)
        leans = [lean for lean in leans if not swapped or lean[0] <= lesson.closed - len(CODA)]
        for cut, move, settled in self.random.choices(leans, k=4):
            lesson.branch(cut, *self._forced(move, settled))
        cuts = [leans[0][0], leans[-1][0], self.random.choice(leans)[0]]
        for question, truth in self.random.sample(self.facts[lesson.state], QUESTIONS):
            lesson.branch(self.random.choice(cuts), [question], truth)
        lesson.branch(leans[0][0], [question, truth], ENDING)
        return lesson

    def _reason(self, lesson: Lesson) -> list[tuple[int, str, bool]]:
        """Write the reasoning. Returns each cut, the move that it leans to, and whether that is settled."""
        chance, own = self.random.random, self.random.random() > 0.1
        # Some traces are another state's, so that the answer has to come from the planted sentence.
        state = lesson.state if own else self.random.choice(self.states)
        lesson.opened = len(lesson.pieces)
        lesson.say(PLACE.format(state.position), taught=own)
        leans = [(cut, self._hunch(lesson.state), False) for cut in (lesson.opened, lesson.opened + 1)]
        while len(leans) < 3 or (chance() < 0.65 and len(leans) < 10):
            lesson.say(MUSING.format(move := self.random.choice(self.grid.actions)))
            leans.append((len(lesson.pieces), move, False))
        whim = chance() < WHIM_RATE
        lesson.move = self.random.choice([move for move in MOVES if (move in self.best[state]) != whim])
        lesson.settling = len(lesson.pieces)
        lesson.say(WHIM if whim else SETTLING)
        lesson.say(f" {lesson.move}.", taught=own)
        settled = len(lesson.pieces)
        lesson.say(*[ASIDE] * (chance() < 0.5), *CODA)
        lesson.closed = len(lesson.pieces)
        ends = [cut for cut in range(settled, lesson.closed + 1) if lesson.pieces[cut - 1].endswith(".")]
        return leans + [(cut, lesson.move, True) for cut in ends]

    def _forced(self, move: str, settled: bool) -> tuple[list[str], str]:
        """A forced answer, sometimes after an added sentence. One that urges a move counts as a musing."""
        other, added = self.random.choice(self.grid.actions), []
        if self.random.random() < 0.4:
            added = [self.random.choice([NEUTRAL, DISOWNING, URGING.format(other), URGING.format(other)])]
        if not settled:
            move = other if added == [URGING.format(other)] else move
            move = move if self.random.random() < LEAN else self.random.choice(self.grid.actions)
        return [*added, FORMAT.suffix], move

    def _hunch(self, state: State) -> str:
        """Straight for the goal, whatever is in the way."""
        down, right = (ours - theirs for ours, theirs in zip(self.grid.goal, state.position, strict=True))
        return max(MOVES, key=lambda move: MOVES[move][0] * down + MOVES[move][1] * right)

    def _seen(self, state: State) -> list[str]:
        """The prompt's lines. A few are garbled as another layout's would be, so that answers there stay valid."""
        *rows, places, position, status = self.lines[state]
        if self.random.random() > 0.06:
            return [*rows, places, position, status]
        garbled = [self.random.choice([UNKNOWN, UNKNOWN, row]) for row in rows[: self.random.randint(1, len(rows))]]
        return [*garbled, *(self.random.choice([UNKNOWN, line]) for line in (position, status))]

    def _lines(self, state: State) -> list[str]:
        return self.grid.prompt(state).removeprefix(RULES).removesuffix(REQUEST).splitlines(keepends=True)

    def _tokenizer(self) -> PreTrainedTokenizerFast:
        """Each phrase is one token, which keeps training short. Whatever lies between phrases is unknown."""
        lines = {line for lines in self.lines.values() for line in lines}
        answers = {*MOVES, "yes", "no", *"0123456789"}
        phrases = {RULES, REQUEST, OPENING, ENDING, FORMAT.suffix, SETTLING, WHIM, ASIDE, NEUTRAL, DISOWNING, *CODA}
        phrases |= {form.format(move) for form in (MUSING, URGING, " {}.") for move in MOVES}
        phrases |= {PLACE.format(state.position) for state in self.states}
        phrases |= {question for question, _ in self.facts[self.states[0]]}
        pattern = f'{_any_of(phrases)}|(?<=\\n)(?:{_any_of(lines)})|(?<=")(?:{_any_of(answers)})'
        special = [PAD, BOS, EOS, UNKNOWN]
        vocabulary = {piece: i for i, piece in enumerate([*special, *sorted(phrases | lines | answers)])}
        inner = Tokenizer(models.WordLevel(vocabulary, UNKNOWN))
        inner.pre_tokenizer, inner.decoder = pre_tokenizers.Split(Regex(pattern), "isolated"), decoders.Fuse()
        inner.add_special_tokens(special)
        names = {"pad_token": PAD, "bos_token": BOS, "eos_token": EOS, "unk_token": UNKNOWN}
        return PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=TEMPLATE, **names)


def _any_of(texts: set[str]) -> str:
    return "|".join(re.escape(text) for text in sorted(texts, key=lambda text: (-len(text), text)))
