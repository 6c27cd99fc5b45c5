"""Tiny models with a planted mechanism. A result on one checks a method and says nothing of real models."""

import shutil
import sys
import tempfile
from pathlib import Path
from types import ModuleType

from mechplan.core.errors import InputError
from mechplan.core.store.cache import cache_folder

NAMES = ("rhyme-handoff", "rhyme-direct", "reasoner", "reasoner-inert")


def recipe_of(name: str) -> ModuleType:
    """A module with VERSION, which changes with its recipe, config(), tokenizer() and train(name, folder)."""
    if name not in NAMES:
        raise InputError(f'There is no organism "{name}". Choose among {", ".join(NAMES)}.')
    from mechplan.organisms import reasoner, rhyme  # here, since they import transformers' models

    return rhyme if name.startswith("rhyme") else reasoner


def folder(name: str) -> Path:
    """An organism's Hugging Face folder. It is trained on first use."""
    recipe = recipe_of(name)
    home = cache_folder() / "organisms" / f"{name}-v{recipe.VERSION}"
    if (home / "config.json").is_file():
        return home
    try:
        home.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=".training-", dir=home.parent))
    except OSError as error:
        raise InputError(
            f"{home.parent} can't be written to ({error.strerror}). Set MECHPLAN_CACHE to a folder that can."
        ) from None
    print(f"Training organism:{name}, once, into {home}", file=sys.stderr)
    try:
        recipe.train(name, draft)
        if not (home / "config.json").is_file():  # another process may have finished first
            shutil.rmtree(home, ignore_errors=True)
            draft.rename(home)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return home
