"""PyTorch models with compiled blocks in them.

`replace.py` has the steps of `accelerate`, and `install.py` makes the only lasting changes to a model.
Each folder's docstring says what belongs in it.
"""

from importlib.util import find_spec

from ffncc.support.errors import UnsupportedError

if not find_spec("torch"):
    raise UnsupportedError("accelerate needs PyTorch, as does --text; install ffncc with its extra `torch`")

from ffncc.pytorch.install import restore
from ffncc.pytorch.replace import accelerate

__all__ = ["accelerate", "restore"]
