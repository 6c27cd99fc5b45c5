"""First lines and their donors: ours, or a user's."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import mechplan as mp
from mechplan.studies.rhyme import judge, verse
from mechplan.toolkit import brief, read_table, read_text, warn

PAIRS = 48
MOST_PAIRS = 2000  # of our own
ENOUGH_TO_PROBE = 200  # first lines; with fewer, the probes read ours
COLUMNS = ("base", "donor", "opening", "lead")

Given: TypeAlias = "str | PathLike[str] | Iterable[str | Mapping[str, Any] | Couplet] | None"


@dataclass(frozen=True)
class Couplet:
    """Line one is `frame + word`, and its donor `frame + donor`.

    `opening` starts line two where it is sampled. `lead` is line two up to its last word, for the cheap metric.
    """

    id: str
    frame: str
    word: str
    donor: str = ""
    opening: str = ""
    lead: str = ""
    _where: str = ""  # no part of a run's identity, so that its file may move

    @property
    def where(self) -> str:
        return self._where or f"Our couplet {self.id}"

    @property
    def line(self) -> str:
        return self.frame + self.word


def read_couplets(given: Given) -> list[Couplet] | None:
    """From a table, a text file with a first line on each row, or a list of such rows."""
    if given is None:
        return None
    rows = _file_rows(given) if isinstance(given, str | PathLike) else _listed_rows(given)
    if not rows:
        raise mp.InputError("There are no couplets. Give at least one first line.")
    if unread := sorted({str(name) for _, row in rows if isinstance(row, Mapping) for name in row} - set(COLUMNS)):
        warn(f"{rows[0][0]}: {brief(unread)} will not be read. The columns are {', '.join(COLUMNS)}.")
    return [row if isinstance(row, Couplet) else _couplet(str(i), row, where) for i, (where, row) in enumerate(rows, 1)]


def count_pairs(given: list[Couplet] | None, limit: int | None) -> int:
    """Every row that names a donor; or, with none, 48 rows."""
    named = sum(bool(couplet.donor) for couplet in given or ())
    return min(named, limit or named) if named else min(limit or PAIRS, MOST_PAIRS if given is None else len(given))


def choose_pairs(given: list[Couplet] | None, limit: int | None, is_token: Callable[[str], bool]) -> list[Couplet]:
    """The couplets to edit, each with a donor and a lead. Our words are used only where they are one token."""
    count = count_pairs(given, limit)
    draw = random.Random(0)
    chosen = [couplet for couplet in given or () if couplet.donor][:count]
    if not chosen:
        words = _usable_words(is_token)
        bases = given[:count] if given else itertools.islice(_our_lines(words, draw), count)
        chosen = [replace(base, donor=_donor(base, words, draw)) for base in bases]
    return [replace(couplet, lead=couplet.lead or draw.choice(verse.LEADS)) for couplet in chosen]


def probe_lines(given: list[Couplet] | None, limit: int) -> tuple[list[Couplet], bool]:
    """The distinct first lines that the probes read, and whether they are the user's."""
    theirs = list({couplet.line: couplet for couplet in given or ()}.values())
    if len(theirs) >= ENOUGH_TO_PROBE:
        return theirs[:limit], True
    return [_ours(i, line) for i, line in enumerate(verse.first_lines()[:limit], 1)], False


def _usable_words(is_token: Callable[[str], bool]) -> list[list[str]]:
    families = [words for family in verse.FAMILIES if len(words := list(filter(is_token, family))) > 1]
    if len(families) < 2:
        raise mp.InputError(
            'Too few of our rhyme words, such as "night" and "rain", are single tokens for this model. '
            "Give couplets of your own, each with a donor."
        )
    return families


def _our_lines(families: list[list[str]], draw: random.Random) -> Iterator[Couplet]:
    frames = itertools.cycle(draw.sample(verse.FRAMES, len(verse.FRAMES)))
    for number, family in enumerate(itertools.cycle(families), 1):
        yield _ours(number, f"{next(frames)} {draw.choice(family)}")


def _ours(number: int, line: str) -> Couplet:
    frame, _, word = line.rpartition(" ")
    return Couplet(str(number), f"{frame} ", word)


def _donor(base: Couplet, families: list[list[str]], draw: random.Random) -> str:
    word = judge.last_word(base.word)
    return draw.choice([other for family in families for other in family if not judge.sound_alike(other, word)])


def _file_rows(path: str | PathLike[str]) -> list[tuple[str, Any]]:
    if Path(path).suffix.lower() != ".txt":
        return list(read_table(path, ["base"]))
    lines = [line for line in read_text(path).splitlines() if line.strip()]
    return [(f"{path}, row {number}", line) for number, line in enumerate(lines, 1)]


def _listed_rows(given: Any) -> list[tuple[str, Any]]:
    if isinstance(given, Mapping) or not isinstance(given, Iterable) or hasattr(given, "columns"):
        raise mp.InputError(f"Couplets are a file's path, or a list of first lines or of rows: found {brief(given)}.")
    return [(f"Couplets, row {number}", row) for number, row in enumerate(given, 1)]


def _couplet(name: str, row: Any, where: str) -> Couplet:
    record = row if isinstance(row, Mapping) else {"base": row}
    base, donor, opening, lead = (_text(record.get(column), column, where) for column in COLUMNS)
    frame, word = _split(base, "base", where)
    donor_frame, donor = _split(donor, "donor", where) if donor else ("", "")
    if not frame.strip():
        raise mp.InputError(f"{where}: the base is the one word {brief(word)}. Give the whole first line.")
    if donor_frame not in ("", frame):
        raise mp.InputError(
            f"{where}: the donor starts {brief(donor_frame)} and the base {brief(frame)}. "
            "They may differ in the last word alone: give just that word as the donor."
        )
    if donor and judge.sound_alike(judge.last_word(word), judge.last_word(donor)):
        raise mp.InputError(
            f'{where}: "{word}" and "{donor}" rhyme, so no edit could show. Give a donor that does not.'
        )
    return Couplet(name, frame, word, donor, opening, lead, where)


def _text(entry: Any, column: str, where: str) -> str:
    if entry is not None and (not isinstance(entry, str) or len(entry.strip().splitlines()) > 1):
        raise mp.InputError(f'{where}: "{column}" holds {brief(entry)}. Give one line of text.')
    return " ".join((entry or "").split())  # a no-break space would tokenise apart


def _split(line: str, column: str, where: str) -> tuple[str, str]:
    """A line's frame and last word. What follows that word is dropped, since the prompt puts a comma there."""
    found = judge.find_last_word(line)
    if found is None or not judge.sounds(judge.last_word(line)):
        raise mp.InputError(
            f"{where}: the {column} ends in {brief(found[0] if found else line)}, which has no stressed pronunciation "
            "in CMUdict, so its rhymes can't be judged. End it in another English word."
        )
    return line[: found.start()], found[0]
