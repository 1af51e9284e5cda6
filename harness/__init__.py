"""One fair protocol for comparing ways to scale GNN training.

The public API is listed in __init__.pyi. It loads lazily, so that commands start without torch.
"""

import warnings

import lazy_loader

# torch-geometric 2.8 calls it on import, and users cannot act on the warning.
warnings.filterwarnings("ignore", r"`torch\.jit\.script` is", FutureWarning)

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
