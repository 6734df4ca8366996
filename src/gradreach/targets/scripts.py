"""An unmodified training script as a target: run to its first backward pass, and judged there."""

import math
import runpy
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

from gradreach.capture.scripts.follower import Request
from gradreach.capture.scripts.passes import rerun
from gradreach.capture.trace import Source, Trace
from gradreach.capture.wrappers import parameters_of
from gradreach.demands import Demands
from gradreach.diagnosis import diagnose
from gradreach.errors import GradreachError
from gradreach.evidence.dossier import Evidence
from gradreach.findings import Finding, Report
from gradreach.flow.records import Flow
from gradreach.targets.loading import execute, find_module
from gradreach.targets.owners import model_of
from gradreach.words import listed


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


def judge(request: Request, demands: Demands) -> Report:
    """The report on the step that ends in this backward pass. The script cannot go on after it."""
    recorder, loss = request.recorder, request.loss
    passes = recorder.behind(loss)
    if not passes:
        raise GradreachError(
            "The script called backward(), but no call of an nn.Module with trainable parameters "
            "was seen before it. Call the model as `model(x)`, not `model.forward(x)`, or write a "
            "build() function and use `gradreach check`."
        )
    called = [each.call.module for each in passes]
    learners = _learners(request)
    if learners:
        called = [m for m in called if not learners.keys().isdisjoint(map(id, m.parameters()))]
    model = model_of(learners.values(), called)
    notes = _set_aside(model, recorder.finish(model, loss), request, set(learners))
    with torch.enable_grad():
        trace = recorder.trace_of(passes, model, loss)
        report = diagnose(Evidence(trace, demands, partial(rerun, trace, passes)))
    if report.ok and not trace.is_live(trace.loss) and not trace.trainable:
        report = replace(report, findings=(_all_frozen(passes[-1].call.source),))
    if request.scale != 1:
        notes.append(f"The sizes shown are without the GradScaler's factor of {request.scale:g}.")
    flow = _shifted(report.flow, -math.log10(request.scale))
    return replace(report, notes=(*notes, *report.notes), flow=flow)


def _learners(request: Request) -> dict[int, torch.Tensor]:
    """The parameters that this loss must train: those of the optimisers that it has to do with."""
    trace = request.recorder.finish(nn.Module(), request.loss)
    reached = {key for key, edge in trace.graph.leaves.items() if edge[0] in trace.reached}
    across_cuts = {id(value.given) for value in trace.lineage}
    groups = [{id(p): p for p in parameters_of(each)} for each in request.optimizers]
    chosen = (
        [group for group in groups if not reached.isdisjoint(group)]
        or [group for group in groups if not across_cuts.isdisjoint(group)]
        or groups
    )
    return {key: parameter for group in chosen for key, parameter in group.items()}


def _set_aside(model: nn.Module, trace: Trace, request: Request, learners: set[int]) -> list[str]:
    """Freeze what neither this loss nor its optimisers concern, and say what is odd about that."""
    if not learners:
        return []
    for name, parameter in trace.trainable.items():
        if id(parameter) not in learners and name not in trace.weight_edges:
            parameter.requires_grad_(False)
    held = {id(p) for optimizer in request.optimizers for p in parameters_of(optimizer)}
    strays = [name for name in trace.weight_edges if id(trace.trainable[name]) not in held]
    notes = []
    if strays:
        notes.append(f"No optimiser holds {listed(strays)}, so the gradient there is not used.")
    if held - learners:
        notes.append(
            "This loss reaches no parameter of another optimiser, which is not judged. "
            f"`--skip {request.skipped + 1}` checks the next backward pass."
        )
    return notes


def _all_frozen(source: Source | None) -> Finding:
    """For `check` a frozen model is a choice. A script that calls backward() on one crashes."""
    message = "Every parameter is frozen, so the loss has no graph and backward() raises an error."
    remedy = "Call `requires_grad_(True)` on the part that should learn."
    return Finding("severed", "fault", "", source, message, remedy)


def _shifted(flow: Flow, log10: float) -> Flow:
    depth = tuple(replace(site, log10_norm=site.log10_norm + log10) for site in flow.depth)
    time = {
        name: replace(line, log10_norm=line.log10_norm + log10) for name, line in flow.time.items()
    }
    return replace(flow, depth=depth, time=time)
