"""Loading a checkpoint with `weights_only=True`, past the settings and objects saved in it."""

import re
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch

from gradreach.errors import GradreachError
from gradreach.files import unreadable

# Their functions only rebuild data. A file that calls any other is not merely a checkpoint.
_DATA_MODULES = ("numpy.", "collections.", "datetime.", "torch.", "types.", "copyreg.")
_DATA_BUILTINS = ("dict", "list", "tuple", "frozenset", "range", "slice", "int", "float", "object")
_MOST_STAND_INS = 200


class Skipped:
    """Stands in for an object of any class, whose own code is never imported or run."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


def load_checkpoint(path: Path) -> object:
    """Each name that PyTorch refuses gets a stand-in, and the file is read again."""
    stand_ins: dict[str, type] = {}
    for _ in range(_MOST_STAND_INS):
        allowed: list[Any] = [(kind, name) for name, kind in stand_ins.items()]
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                torch.serialization.safe_globals(allowed),
            ):
                mapped = zipfile.is_zipfile(path)
                return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
        except GradreachError:
            raise
        except Exception as error:  # unpickling foreign bytes can raise anything
            text = str(error)
            if not (isinstance(error, UnpicklingError) and (new := _next_stand_in(path, text))):
                break
            stand_ins |= new
    if blocked := re.search(r"GLOBAL (\S+) whose module", text):
        raise _runs_code(path, blocked[1])
    if "TorchScript" in text:
        raise unreadable(path, "it is a TorchScript archive; save a state_dict()")
    if "Unsupported operand 149" in text:
        why = "it is a pickle of protocol 4 or later, which `weights_only` cannot read"
        raise unreadable(path, f"{why}; save it with torch.save's defaults")
    raise unreadable(path, "it is cut off, or is not a file of PyTorch weights")


def _next_stand_in(path: Path, refusal: str) -> dict[str, type] | None:
    if filled := re.search(r"but got <class 'skipped\.(\S+)'>", refusal):
        # PyTorch fills only its own containers, so that is what this class must make.
        container = list if "lists" in refusal else OrderedDict
        return {filled[1]: _stand_in(filled[1], __new__=lambda *_: container())}
    if not (unknown := re.search(r"GLOBAL (\S+) was not an allowed", refusal)):
        return None
    name = unknown[1] if "." in unknown[1] else f"builtins.{unknown[1]}"
    is_class = name.rpartition(".")[2].lstrip("_")[:1].isupper()
    if is_class or name.startswith(_DATA_MODULES) or unknown[1] in _DATA_BUILTINS:
        return {name: _stand_in(name)}

    def refuse(*_: object) -> None:
        raise _runs_code(path, unknown[1])

    return {name: _stand_in(name, __init__=refuse)}  # settings may well name a function


def _stand_in(name: str, **methods: Any) -> type:
    return type(name, (Skipped,), {"__module__": "skipped", **methods})


def _runs_code(path: Path, name: str) -> GradreachError:
    return unreadable(path, f"loading it would run code ({name}); save a state_dict() alone")
