"""Fleet prognostics in JAX: remaining useful life, degradation detection and replacement advice."""

import lazy_loader

__version__ = "0.2.0"

# `__init__.pyi` lists the public names. Each is imported on first use, so that `cmapss --help` does not import JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
