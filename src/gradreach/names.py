"""The dotted names of modules and parameters. The model's own is empty."""

from collections.abc import Iterable
from itertools import takewhile


def common_parent(names: Iterable[str]) -> str:
    levels = zip(*(name.split(".") for name in names), strict=False)
    return ".".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))


def owner(parameter: str) -> str:
    return parameter.rpartition(".")[0]


def is_inside(name: str, module: str) -> bool:
    return module in ("", name) or name.startswith(module + ".")


def ancestors(name: str) -> list[str]:
    """From the model down to the name's parent."""
    steps = name.split(".")
    return [".".join(steps[:count]) for count in range(len(steps))]
