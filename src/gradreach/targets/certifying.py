"""What `gradreach certify` proves things about: a weights file's layers, or a target's model."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn

from gradreach.capture.arguments import first_input
from gradreach.errors import GradreachError
from gradreach.targets.checkpoints import SUFFIXES, recurrent_layers
from gradreach.targets.loading import load
from gradreach.words import listed


class Subject(NamedTuple):
    name: str
    module: nn.Module
    batch: Tensor | None = None  # what the target feeds it, if needed and a float tensor
    notes: tuple[str, ...] = ()


def subjects(
    target: str, only: str | None, activation: str | None, with_batch: bool
) -> list[Subject]:
    """`only` names one layer of the file, or one submodule of the model."""
    path = Path(target)
    is_file = path.suffix.lower() in SUFFIXES or (path.is_file() and path.suffix.lower() != ".py")
    if is_file and not target.startswith("hf:"):
        found = [
            Subject(layer.name, layer.module, notes=(layer.note,) if layer.note else ())
            for layer in recurrent_layers(path, activation)
        ]
    elif activation is not None:
        raise GradreachError("--activation goes with a weights file. A model has its own.")
    else:
        found = list(_of_model(target, only, with_batch))
    chosen = [subject for subject in found if only in (None, subject.name)]
    if not chosen:
        raise _unknown(target, only, [subject.name for subject in found])
    return chosen


def _of_model(target: str, only: str | None, with_batch: bool) -> Iterator[Subject]:
    """The model's recurrent layers, or the whole of a model that has none."""
    model, inputs, loss = load(target, needs_inputs=with_batch)
    modules = dict(model.named_modules())
    if only is not None and only not in modules:
        raise _unknown(target, only, [name for name, _ in model.named_children()])
    recurrent = [name for name in modules if isinstance(modules[name], nn.RNNBase | nn.RNNCellBase)]
    for name in (recurrent or [""]) if only is None else [only]:
        wanted = with_batch or (inputs is not None and not name and not recurrent)
        batch = first_input(model, inputs, loss, modules[name]) if wanted else None
        yield Subject(name, modules[name], batch)


def _unknown(target: str, name: str | None, known: list[str]) -> GradreachError:
    others = f" It has {listed(known, 6)}." if known else ""
    return GradreachError(f"{target} has no module {name!r}.{others}")
