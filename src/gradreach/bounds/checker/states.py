"""Where a recurrence's state can be, and so which slopes its steps can have."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from gradreach.bounds.checker.ellipsoid import Ellipsoid, advance, beside, deviation
from gradreach.bounds.checker.norms import Unproved
from gradreach.layers.cell_ranges import CellWeights, Slopes
from gradreach.layers.intervals import Interval
from gradreach.layers.stages import Choose, Stage

SHRINKINGS = 8


def slopes_everywhere(cells: tuple[CellWeights, ...], x: Interval | None) -> list[Slopes]:
    """Each layer's slopes at any step, for inputs in `x` and a state that started at zero.

    With no `x`, a plain cell's hold for any state at all.
    """
    slopes = []
    for cell in cells:
        n = cell.units
        h = Interval.full(n) if cell.kind == "relu" else Interval.full(n, -1, 1)
        if x is None or not x.radius.isfinite().all():
            nets = Interval.full(len(cell.hidden))
            if cell.kind == "gru":  # the candidate's term from the state has no input in it
                from_state = (h.through(cell.hidden) + cell.bias)[2 * n : 3 * n]
                nets = Interval.cat([nets[: 2 * n], from_state, nets[:n]])
            state = cell.reachable(nets) if cell.kind == "lstm" else h
        else:
            # If every h lies in a box, then it also lies in what the cell can reach from there.
            for _ in range(SHRINKINGS):
                nets = cell.nets(h, x)
                state = cell.reachable(nets)
                h = h.meet(state[:n])
            state = Interval.cat([h, state[n:]])
        slopes.append(cell.slopes(nets, state))
        if cell.gated or x is not None:
            x = h
    return slopes


def stages_along(
    cells: tuple[CellWeights, ...], inputs: Interval, choose: Choose
) -> Iterator[tuple[Stage, Callable[[], Stage]]]:
    """Each layer's stage at each step, for sequences in a box and a zero initial state.

    The state stays in a box, and in an ellipsoid round the rounded path of the inputs' centre.
    A step moves the deviation from that path by a mean of Jacobians, which its stage holds.
    Beside each stage comes a function that gives it again with a swing and far narrower slopes.
    """
    size = cells[0].size
    total = size * len(cells)
    centres = [torch.zeros(size, dtype=torch.float64) for _ in cells]
    boxes = [Interval.point(centre) for centre in centres]
    ellipsoid = _restart(boxes, centres)
    for low, high in zip(inputs.low, inputs.high, strict=True):
        x = Interval(low, high)
        x_centre = x.centre
        for k, cell in enumerate(cells):
            start, n, point = k * size, cell.units, Interval.point(centres[k])
            on_path = cell.nets(point, Interval.point(x_centre))
            nets, moved = cell.nets(boxes[k], x), deviation(x, x_centre)
            own, below = slice(start, start + n), start - size if k else total
            if ellipsoid is not None:
                by_state = ellipsoid.form(on_path, own, cell.hidden).box
                if k:
                    fed = slice(below, below + n)
                    nets = nets.meet(ellipsoid.form(by_state, fed, cell.incoming).box)
                else:
                    nets = nets.meet(by_state + Interval(-moved, moved).through(cell.incoming))
            slopes = cell.slopes(nets.hull(on_path), boxes[k].hull(point))
            place = total, start, below if k else None
            wide = cell.stage(slopes, total, start, below)
            narrow = partial(_with_swing, cell, place, wide.reads, ellipsoid, moved, on_path, point)
            image = cell.step(on_path, point)
            centres[k], boxes[k] = image.centre, cell.step(nets, boxes[k])
            if cell.kind == "gru":
                boxes[k] = boxes[k].meet(Interval.full(n, -1, 1))
            if ellipsoid is not None:
                push = torch.zeros(total, dtype=torch.float64)
                push[start : start + size] = image.radius
                try:
                    joined = (
                        ellipsoid
                        if k
                        else beside(ellipsoid, moved, partial(wide.apply, slopes=wide.centre))
                    )
                    ellipsoid = advance(joined, wide, choose, push)
                    extent = ellipsoid.extent()
                    boxes[k] = boxes[k].meet(
                        Interval.around(centres[k], extent[start : start + size])
                    )
                    # Start afresh from the boxes once they are the tighter of the two.
                    if extent.norm() > math.sqrt(total) * _deviations(boxes, centres).norm():
                        raise Unproved
                except Unproved:
                    ellipsoid = _restart(boxes, centres)
            x, x_centre = boxes[k][:n], centres[k][:n]
            yield cell.stage(slopes, *place), narrow


def _with_swing(
    cell: CellWeights,
    place: tuple[int, int, int | None],
    reads: Tensor,
    ellipsoid: Ellipsoid | None,
    moved: Tensor,
    nets: Interval,
    state: Interval,
) -> Stage:
    """The slopes to first order in the deviation from a path that has these nets and this state."""
    if ellipsoid is None or cell.kind == "relu":
        raise Unproved
    _, start, below = place
    joined = (
        beside(ellipsoid, moved, lambda x: cell.joint @ x[reads]) if below is None else ellipsoid
    )
    own = slice(start, start + cell.size)
    forms = cell.slopes(joined.form(nets, reads, cell.joint), joined.form(state, own))
    stage = cell.stage({edges: form.rest for edges, form in forms.items()}, *place)
    return replace(stage, swing=torch.cat([form.swing for form in forms.values()]))


def _deviations(boxes: list[Interval], centres: list[Tensor]) -> Tensor:
    return deviation(Interval.cat(boxes), torch.cat(centres))


def _restart(boxes: list[Interval], centres: list[Tensor]) -> Ellipsoid | None:
    radius = _deviations(boxes, centres)
    return Ellipsoid.holding(radius) if radius.max() < 1e100 else None
