"""The verdict on a script, at the backward pass where it was stopped."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import nn
from torch.optim import Optimizer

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
from gradreach.names import common_parent, owner
from gradreach.targets.owners import model_of, names_of
from gradreach.words import listed, named


def judge(request: Request, demands: Demands) -> Report:
    """The report on the step that ends in this backward pass. The script cannot go on after it."""
    recorder, passes, loss = request.recorder, request.passes, request.loss
    if not passes:
        raise GradreachError(
            "The script called backward(), but no call of an nn.Module with trainable parameters "
            "was seen before it. `run` follows calls such as `model(x)`. For plain tensors, or a "
            "method that reads parameters directly, pass a module and a step function to `check`."
        )
    called = [each.call.module for each in passes]
    learners, unreached, idle = _learners(request)
    if learners:
        called = [m for m in called if not learners.keys().isdisjoint(map(id, m.parameters()))]
    model = model_of(learners.values(), called)
    if learners and next(model.parameters(), None) is None:
        raise GradreachError(
            f"This loss trains only plain tensors, and `run` judges modules. {_next(request)}"
        )
    strays = _set_aside(model, recorder.finish(model, loss), request, set(learners))
    with torch.enable_grad():
        trace = recorder.trace_of(passes, model, loss)
        again = partial(rerun, trace, passes)
        report = diagnose(Evidence(trace, demands, again, is_scaled=request.scale > 1))
    findings = [*(_idle_optimizer(each, trace) for each in idle), *report.findings]
    if not (findings or trace.trainable):
        findings.append(_all_frozen(passes[-1].call.source))
    if strays and unreached - set(map(id, model.parameters())):
        findings.insert(0, _stale_optimizer(strays))
    notes = _notes(request, strays, set(learners))
    for finding in [each for each in report.findings if each.cause == "unused"]:
        if request.retains_graph and _is_in_graph(trace, finding):
            findings.remove(finding)
            notes.append(
                f"This loss does not reach {named(finding.where)}, but the graph is kept for "
                f"another pass. {_next(request)}"
            )
        else:
            notes.append(f"If a later loss is to train what is unused here: {_next(request)}")
    if request.scale != 1:
        notes.append(f"The sizes shown are without the GradScaler's factor of {request.scale:g}.")
    flow = _shifted(report.flow, -math.log10(request.scale))
    all_notes = tuple(dict.fromkeys([*notes, *report.notes]))
    return replace(report, findings=tuple(findings), notes=all_notes, flow=flow)


def _next(request: Request) -> str:
    return f"`--skip {request.skipped + 1}` checks the next backward pass."


def _learners(request: Request) -> tuple[dict[int, torch.Tensor], set[int], list[Optimizer]]:
    """The parameters that this loss must train: those of the optimisers that it has to do with.

    Also the ids of those that such optimisers hold in vain, as the loss was not computed from them,
    and the idle optimisers that no cut in this pass explains.
    """
    trace = request.recorder.finish(nn.Module(), request.loss)
    reached = {key for key, edge in trace.graph.leaves.items() if edge[0] in trace.reached}
    used = reached | {id(value.given) for value in trace.lineage}
    groups = {each: {id(p): p for p in parameters_of(each)} for each in request.optimizers}
    chosen = [each for each in groups if not reached.isdisjoint(groups[each])]
    cut_off = [each for each in groups if each not in chosen and not used.isdisjoint(groups[each])]
    idle = [each for each in request.idle if each not in cut_off]
    chosen = [*chosen, *(each for each in cut_off if each in request.idle or not chosen)]
    held = {key: p for each in chosen or groups for key, p in groups[each].items()}
    in_vain = {key for key, p in held.items() if key not in used and isinstance(p, nn.Parameter)}
    is_adrift = not chosen and any(trace.graph.nodes[index].is_weight for index in trace.reached)
    return ({}, in_vain, []) if is_adrift else (held, in_vain, idle)


def _set_aside(model: nn.Module, trace: Trace, request: Request, learners: set[int]) -> list[str]:
    """Freeze what is another loss's to train. Return what no optimiser holds."""
    for name, parameter in trace.trainable.items() if learners else ():
        was_fed = id(parameter) in request.fed and bool(trace.weight_edges)
        if (was_fed or id(parameter) not in learners) and name not in trace.weight_edges:
            parameter.requires_grad_(False)
    held = {id(p) for optimizer in request.optimizers for p in parameters_of(optimizer)}
    return [name for name in trace.weight_edges if held and id(trace.trainable[name]) not in held]


def _notes(request: Request, strays: list[str], learners: set[int]) -> list[str]:
    notes = []
    if strays:
        notes.append(f"No optimiser holds {listed(strays)}, so the gradient there is not used.")
    others = [
        p for each in request.optimizers for p in parameters_of(each) if id(p) not in learners
    ]
    if learners and others:
        notes.append(
            f"This loss does not reach {listed(names_of(others))} of another optimiser, which is "
            f"not judged. {_next(request)}"
        )
    return notes


def _is_in_graph(trace: Trace, finding: Finding) -> bool:
    edges = [trace.graph.leaves.get(id(trace.trainable[name])) for name in finding.weights]
    return all(edge and edge[0] not in trace.reached for edge in edges)


def _stale_optimizer(strays: list[str]) -> Finding:
    """Only a risk: an optimiser may also hold copies on purpose, as for mixed precision."""
    message = (
        f"The optimiser holds parameters that are not in the model, and not {listed(strays, 2)}, "
        "which it therefore cannot update."
    )
    remedy = "Make the optimiser after the model is built and its layers are replaced."
    where = common_parent(map(owner, strays))
    return Finding("unused", "risk", where, None, message, remedy, tuple(strays))


def _idle_optimizer(optimizer: Optimizer, trace: Trace) -> Finding:
    parameters = parameters_of(optimizer)
    edges = [trace.graph.leaves.get(id(parameter)) for parameter in parameters]
    message = f"The optimiser of {listed(names_of(parameters))} has only stepped with no gradient."
    if any(edge and edge[0] in trace.reached for edge in edges):
        remedy = "This loss does give it one, so call `zero_grad()` after `step()`, not before."
    else:
        remedy = "Look for a `.detach()` or `no_grad` in the loss that should train it."
    return Finding("severed", "fault", "", None, message, remedy)


def _all_frozen(source: Source | None) -> Finding:
    """For `check` a frozen model is a choice. In a script that calls backward() it is a slip."""
    message = "Every parameter is frozen, so backward() has nothing to give a gradient to."
    remedy = "Call `requires_grad_(True)` on the part that should learn."
    return Finding("severed", "fault", "", source, message, remedy)


def _shifted(flow: Flow, log10: float) -> Flow:
    depth = tuple(replace(site, log10_norm=site.log10_norm + log10) for site in flow.depth)
    time = {
        name: replace(line, log10_norm=line.log10_norm + log10) for name, line in flow.time.items()
    }
    return replace(flow, depth=depth, time=time)
