"""The recurrent layers in a weights file, rebuilt as modules."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from gradreach.errors import GradreachError
from gradreach.files import require_readable, unreadable

SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt")
# Parts of a key that wrappers and checkpoint layouts add.
WRAPPERS = {"module", "_orig_mod", "state_dict", "model_state_dict", "model_state"}
PARAMETER = re.compile(r"(weight|bias)_(ih|hh|hr)(_l\d+(_reverse)?)?")
# Checkpoints nest a few levels deep; a pickle may also contain itself.
DEEPEST = 6


@dataclass(frozen=True, eq=False)
class SavedLayer:
    """`name` is its path in the saved model. `note` says what the file could not tell."""

    name: str
    module: nn.RNNBase | nn.RNNCellBase
    note: str | None = None


def recurrent_layers(path: str | PathLike[str], activation: str | None = None) -> list[SavedLayer]:
    """Each nn.RNN, GRU, LSTM or cell of theirs in the file. `activation` is a plain one's."""
    if activation not in (None, "tanh", "relu"):
        raise GradreachError(f"The activation is {activation!r}. Use 'tanh' or 'relu'.")
    path = Path(path)
    groups: dict[str, dict[str, Tensor]] = {}
    for key, tensor in _tensors(_load(path)):
        owner, _, leaf = key.rpartition(".")
        if PARAMETER.fullmatch(leaf):
            groups.setdefault(owner, {})[leaf] = tensor
    if not groups:
        raise unreadable(path, "it holds no weights of an nn.RNN, GRU, LSTM or their cells")
    short = [".".join(part for part in key.split(".") if part not in WRAPPERS) for key in groups]
    names = short if len(set(short)) == len(short) else list(groups)
    layers = []
    for name, weights in zip(names, groups.values(), strict=True):
        try:
            layers.append(_rebuilt(name, weights, activation))
        except (LookupError, ValueError, RuntimeError, ZeroDivisionError):
            why = f"the recurrent weights under {name!r} are incomplete or do not fit together"
            raise unreadable(path, why) from None
    return layers


def _load(path: Path) -> object:
    require_readable(path)
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with warnings.catch_warnings(action="ignore"):  # about a foreign file's pickle protocol
            mapped = zipfile.is_zipfile(path)
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except SafetensorError:
        why = "it is cut off, or is not a safetensors file"
    except Exception as error:  # unpickling foreign bytes can raise anything
        why = "it is cut off, or is not a file of PyTorch weights"
        pickled = re.search(r"GLOBAL ([\w.]+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and pickled:
            why = f"it holds a {pickled[1]}, and loading that could run code; save a state_dict()"
        elif "TorchScript" in str(error):
            why = "it is a TorchScript archive; save a state_dict()"
    raise unreadable(path, why)


def _tensors(value: object, key: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield key, value
    elif isinstance(value, Mapping | list | tuple) and depth < DEEPEST:
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(item, f"{key}.{name}" if key else str(name), depth + 1)


def _rebuilt(name: str, weights: dict[str, Tensor], activation: str | None) -> SavedLayer:
    """Shapes tell the kind: W_hh has one, three or four rows for each unit."""
    is_cell = "weight_hh" in weights
    suffix = "" if is_cell else "_l0"
    rows, units = weights[f"weight_hh{suffix}"].shape
    options: dict[str, object] = {"bias": f"bias_hh{suffix}" in weights, "device": "meta"}
    if "weight_hr_l0" in weights:
        options["proj_size"], units = weights["weight_hr_l0"].shape
    kind = {1: "RNN", 3: "GRU", 4: "LSTM"}[rows // units]
    if not is_cell:
        options["num_layers"] = sum(bool(re.fullmatch(r"weight_hh_l\d+", key)) for key in weights)
        options["bidirectional"] = "weight_hh_l0_reverse" in weights
    note = None
    if kind == "RNN":
        options["nonlinearity"] = activation or "tanh"
        if activation is None:
            note = (
                "The file does not say tanh or ReLU. A bound for every input holds for both, since "
                "both have slopes in [0, 1]; one for a range of inputs assumes tanh."
            )
    features = weights[f"weight_ih{suffix}"].shape[1]
    module = getattr(nn, kind + "Cell" * is_cell)(features, units, **options)
    wide = any(tensor.dtype == torch.float64 for tensor in weights.values())
    dtype = torch.float64 if wide else torch.float32
    module.load_state_dict({k: t.to(dtype, copy=True) for k, t in weights.items()}, assign=True)
    return SavedLayer(name, module.eval(), note)
