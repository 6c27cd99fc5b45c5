"""What mechplan raises and warns with."""

import importlib
import sys
import warnings
from types import ModuleType


class InputError(ValueError):
    """Bad input. The message says where, what was found, and the fix."""


class MechplanWarning(UserWarning):
    """The numbers are returned, and there is a reason to look twice at them."""


def warn(message: str) -> None:
    warnings.warn(message, MechplanWarning, stacklevel=3)


def say(message: str) -> None:
    """A line for the user that is no reason for doubt."""
    print(message, file=sys.stderr)


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f'This needs the package "{module}", which is not installed. '
            f'Install mechplan\'s "{extra}" extra: pip install ".[{extra}]" in its folder.'
        ) from error


def brief(value: object, limit: int = 60) -> str:
    """A value as it is quoted in a message."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."
