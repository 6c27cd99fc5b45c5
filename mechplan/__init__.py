"""Find where a language model holds its plan, and test whether the plan is used."""

import lazy_loader

# The names are in __init__.pyi. Each is imported on first use, so that `mechplan --help` needs no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
