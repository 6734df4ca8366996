"""An unmodified training script, run as Python would run it."""

import runpy
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from gradreach.errors import GradreachError
from gradreach.targets.loading import execute, find_module


@dataclass(frozen=True)
class Script:
    name: str
    arguments: Sequence[str]
    is_module: bool

    def run(self) -> None:
        """As `python` would, or `python -m`."""
        sys.argv = [self.name, *self.arguments]
        try:
            if self.is_module:
                sys.path.insert(0, str(Path.cwd()))
                runpy.run_module(_runnable(self.name), run_name="__main__", alter_sys=True)
            else:
                execute(Path(self.name), ModuleType("__main__"))
        except SystemExit as stop:
            if isinstance(stop.__context__, KeyboardInterrupt):  # Lightning's answer to Ctrl-C
                raise KeyboardInterrupt from None
            if stop.code:
                how = f"with status {stop.code}" if isinstance(stop.code, int) else f"({stop.code})"
                raise GradreachError(f"{self.name} exited {how}.") from None


def _runnable(name: str) -> str:
    """The module itself, or the `__main__` of a package."""
    if (spec := find_module(name)) is None:
        raise GradreachError(f"Cannot find the module {name!r}. Pass what `python -m` takes.")
    return name if spec.submodule_search_locations is None else _runnable(f"{name}.__main__")
