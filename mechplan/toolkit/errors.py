"""For messages to the user. Bad input raises `mechplan.InputError`."""

from mechplan.core.errors import brief, require, warn

__all__ = ["brief", "require", "warn"]
