"""Parts that are found by name, so that the code which uses them need not import them."""

from collections import UserDict
from pkgutil import resolve_name
from typing import Any


class Registry(UserDict[str, Any]):
    """In the order of registration. A part given as "module:name" is imported at its first use."""

    def __getitem__(self, name: str) -> Any:
        if isinstance(part := self.data[name], str):
            part = self.data[name] = resolve_name(part)
        return part


HEADS = Registry()  # of `heads.base.Head`, by their name in --objective
LOADERS = Registry()  # of other programs' folders: see `inference.loaders`
FRONT_ENDS = Registry()  # of `training.front_end.FrontEnd`, by their key in a run's origin
