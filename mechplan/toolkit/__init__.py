"""What a study is written with, beside `mechplan` itself."""

import lazy_loader

# The names are in __init__.pyi. Each is imported on first use, so that reading a file needs no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
