"""`check`: gather the evidence, ask each cause, keep the roots."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from gradreach.capture.step import Loss, traced
from gradreach.causes import (
    axis,
    contracting,
    dead,
    expanding,
    flat,
    forgetting,
    leak,
    nonfinite,
    saturated,
    severed,
    underflow,
    unused,
)
from gradreach.causes.places import is_inside
from gradreach.causes.roots import with_root
from gradreach.errors import GradreachError
from gradreach.evidence.dossier import Demands, Evidence
from gradreach.evidence.rank import collapse_note, rank_of
from gradreach.findings import CAUSES, Finding, Report
from gradreach.words import named

Ignore = Iterable[str | tuple[str, str]]

# Faults of wiring, which hold whatever the values are.
_WIRING = (severed.find, axis.find, leak.find)
# Faults of size. A cause comes before those that it can bring about: growing activations pin a
# tanh, which shrinks the error, which underflows.
_SIZE = (
    *(nonfinite.find, dead.find, expanding.find, saturated.find, flat.find),
    *(forgetting.find, contracting.find, underflow.find, nonfinite.find_overflow),
)


def check(
    model: nn.Module,
    inputs: Any,
    loss: Loss = None,
    *,
    need: int | None = None,
    causal: bool = False,
    time_axis: int | None = None,
    batch_axis: int | None = None,
    ignore: Ignore = (),
) -> Report:
    """Find where the error signal stops, why, and what fixes it.

    `inputs` and `loss` are as for `measure`.

    need: credit must travel this many steps back.
    causal: no output step may depend on a later input step.
    time_axis: the input's time axis, for models with no recurrent layer or looped cell.
    batch_axis: samples along this input axis must not affect each other.
    ignore: causes, or (cause, where) pairs, that are intended. They become notes.
    """
    demands, intended = Demands(need, causal, time_axis, batch_axis), intentions(ignore)
    with traced(model, inputs, loss, detail=True) as trace:
        return diagnose(
            Evidence(trace, demands, lambda prepare: traced(model, inputs, loss, prepare=prepare)),
            intended,
        )


def assert_flows(model: nn.Module, inputs: Any, loss: Loss = None, **options: Any) -> None:
    """Raise an AssertionError if `check` finds anything. Its argument is the report."""
    __tracebackhide__ = True
    report = check(model, inputs, loss, **options)
    if not report.ok:
        raise AssertionError(report)


def diagnose(
    evidence: Evidence, intended: Iterable[tuple[str, str]] = (), *, with_rank: bool = False
) -> Report:
    """Judge a step that has been traced with detail. `with_rank` pays for the rank in any case."""
    flow = evidence.survey.flow
    roots: list[Finding] = []
    notes = list(flow.notes)
    for find in (*_WIRING, *_SIZE, unused.find):
        for result in find(evidence):
            if isinstance(result, str):
                notes.append(result)
            elif find in _SIZE:
                roots = with_root(roots, result)
            else:
                roots.append(result)
    # A sequence that seems too short may be the batch, read along the wrong axis.
    if not any(root.cause == "axis" for root in roots):
        evidence.require_room_for_need()
    findings = []
    for root in roots:
        summary = f"{root.cause} in {named(root.where)}. {root.message}"
        if any(root.cause == cause and is_inside(root.where, where) for cause, where in intended):
            notes.append(f"Ignored: {summary}")
        elif root.severity == "risk" and root.weights and evidence.fitted:
            notes.append(f"Harmless while the model fits this batch: {summary}")
        else:
            findings.append(root)
    findings.sort(key=lambda finding: (finding.cause != "nonfinite", finding.cause == "unused"))
    trends = [finding for finding in findings if finding.cause in ("contracting", "expanding")]
    has_trend = any(finding.timeline is None for finding in trends)
    rank = rank_of(evidence.trace, evidence.stages.values(), always=with_rank or has_trend)
    if rank and rank.is_collapsed and not has_trend:
        notes.append(collapse_note(rank))
    return Report(tuple(findings), tuple(dict.fromkeys(notes)), flow, rank)


def intentions(ignore: Ignore) -> list[tuple[str, str]]:
    entries = [ignore] if isinstance(ignore, str) else list(ignore)
    pairs = [(entry, "") if isinstance(entry, str) else tuple(entry) for entry in entries]
    for pair in pairs:
        if len(pair) != 2 or pair[0] not in CAUSES:
            raise GradreachError(
                f"Cannot ignore {pair[0]!r}. Pass a list of causes or (cause, where) pairs; "
                f"the causes are {', '.join(CAUSES)}."
            )
    return [(cause, where) for cause, where in pairs]
