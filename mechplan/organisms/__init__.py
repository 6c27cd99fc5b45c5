"""Tiny models with a planted mechanism. A result on one checks a method and says nothing of real models."""

import importlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

from mechplan.core.errors import InputError

# Each module has VERSION, which changes with its recipe, config(), tokenizer() and train(name, folder).
RECIPES = {
    "rhyme-handoff": "mechplan.organisms.rhyme",
    "rhyme-direct": "mechplan.organisms.rhyme",
    "reasoner": "mechplan.organisms.reasoner",
    "reasoner-inert": "mechplan.organisms.reasoner",
}


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "mechplan"
    return Path(os.environ.get("MECHPLAN_CACHE") or default).expanduser()


def recipe_of(name: str) -> str:
    if name not in RECIPES:
        raise InputError(f'There is no organism "{name}". Choose among {", ".join(RECIPES)}.')
    return RECIPES[name]


def folder(name: str) -> Path:
    """An organism's Hugging Face folder. It is trained on first use."""
    recipe = importlib.import_module(recipe_of(name))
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
