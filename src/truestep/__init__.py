"""The same step on every layout, and a resume anywhere. `__init__.pyi` lists the API, and the rest is private."""

import lazy_loader

# Imported on first use, so that the command line can answer without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
