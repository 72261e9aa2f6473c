"""kgtrain trains knowledge-graph embeddings. The names here are public; its modules are private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kgtrain.core import registry
from kgtrain.core.errors import KgtrainError

if TYPE_CHECKING:
    from kgtrain.api.compare import compare
    from kgtrain.api.model import Model, add_to_memory, load
    from kgtrain.api.training import audit, train, tune

__version__ = "0.1.0"
__all__ = ["KgtrainError", "Model", "__version__", "add_to_memory", "audit", "compare"]
__all__ += ["load", "train", "tune"]

# A head that is registered later has the last word in a model of two.
registry.HEADS["link"] = "kgtrain.heads.link.head:LINK"
registry.HEADS["retrieval"] = "kgtrain.heads.text.head:RETRIEVAL"
registry.HEADS["memory"] = "kgtrain.heads.memory.head:DECODER"
registry.LOADERS["dglke"] = "kgtrain.dglke.folder:find_tables"
registry.FRONT_ENDS["dglke"] = "kgtrain.dglke.outputs:FRONT_END"

_HOMES = {"Model": "model", "load": "model", "add_to_memory": "model", "compare": "compare"}
_HOMES |= {"train": "training", "audit": "training", "tune": "training"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Late, so that a command's --help need not wait for them."""
        if name not in _HOMES:
            raise AttributeError(f"module 'kgtrain' has no attribute {name!r}")
        return getattr(import_module(f"kgtrain.api.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
