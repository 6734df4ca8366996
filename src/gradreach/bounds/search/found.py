"""Large Jacobians that really occur: what no upper bound can beat. All in log2."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from gradreach.bounds.search.sweeps import random, steepest_slopes
from gradreach.layers.cell_ranges import CellWeights, Recurrence, stack_stages
from gradreach.layers.cells import cell_step
from gradreach.layers.intervals import Interval
from gradreach.layers.network import Network
from gradreach.layers.stages import Stage

# A longer lag repeats the steps found for this many.
PERIOD = 128
# Multiplications spent on the power iteration at one input.
POWER_WORK = 10**9
# A large state is followed in this many directions.
_DIRECTIONS = 16
# The cells whose gain has a gradient to climb, by their names in `cell_step`, and the most moves.
SMOOTH, CLIMBS = {"tanh": "rnn_tanh", "gru": "gru", "lstm": "lstm"}, 3

Product = tuple[Tensor, float]  # a matrix, and log2 of its factor


def _rescaled(matrix: Tensor, log: float) -> Product:
    size = float(matrix.abs().max())
    return (
        (matrix / size, log + math.log2(size)) if 0 < size < math.inf else (matrix * 0, -math.inf)
    )


def _through(stages: list[Stage], slopes: list[Tensor], start: Product) -> Product:
    matrix, log = start
    for stage, slope in zip(stages, slopes, strict=True):
        real = slope * (slope.abs() > 1e-280)  # less is a zero that was rounded outwards
        matrix, log = _rescaled(stage.apply(matrix, real), log)
    return matrix, log


def _norm(product: Product) -> float:
    matrix, log = product
    return log if log == -math.inf else log + math.log2(torch.linalg.matrix_norm(matrix, 2))


def _identity(size: int) -> Product:
    return torch.eye(size, dtype=torch.float64), 0.0


def by_slopes(stages: list[Stage]) -> float:
    return _norm(_through(stages, steepest_slopes(stages, 12)[0], _identity(stages[0].inputs)))


def repeated_by_slopes(step: list[Stage], lag: int) -> float:
    """For `lag` repeats of one time step's stages."""
    period = min(lag, max(PERIOD // len(step), 16))
    stages, (slopes, directions) = step * period, steepest_slopes(step * period)
    repeats, rest = divmod(lag, period)
    total, size = (directions, 0.0), stages[0].inputs
    if repeats * directions.shape[1] <= size:  # cheaper than the whole matrix
        count = lag * len(step)
        return _norm(
            _through((stages * (repeats + 1))[:count], (slopes * (repeats + 1))[:count], total)
        )
    power = _through(stages, slopes, _identity(size))
    for bit in reversed(f"{repeats:b}"):
        if bit == "1":
            total = _rescaled(power[0] @ total[0], power[1] + total[1])
        power = _rescaled(power[0] @ power[0], 2 * power[1])
    return _norm(_through(stages[: rest * len(step)], slopes[: rest * len(step)], total))


def along(recurrence: Recurrence, boxes: Interval) -> float:
    """For real sequences in boxes of shape (samples, steps, features), from a zero state."""
    lag, found = recurrence.lag, -math.inf
    for low, high in zip(boxes.low, boxes.high, strict=True):
        for direction, cells in enumerate(recurrence.directions):
            box = Interval(low.flip(0), high.flip(0)) if direction else Interval(low, high)
            found = max(found, _climbed(cells, box, lag))
    return found


def _climbed(cells: tuple[CellWeights, ...], box: Interval, lag: int) -> float:
    """From the centre, go to the corner that the gradient points at, for as long as that pays."""
    sequence = box.centre
    product = _along(cells, sequence, lag)
    best = _norm(product)
    smooth = cells[0].kind in SMOOTH and bool((box.radius > 1e-9).any())
    for _ in range(CLIMBS if smooth and best > -math.inf else 0):
        error = torch.linalg.svd(product[0], full_matrices=False).U[:, 0]
        sequence = torch.where(_ascent(cells, sequence, lag, error) > 0, box.high, box.low)
        product = _along(cells, sequence, lag)
        reached = _norm(product)
        gain, best = reached - best, max(best, reached)
        if not gain > 0.3:
            break
    return best


@torch.enable_grad()
def _ascent(cells: tuple[CellWeights, ...], sequence: Tensor, lag: int, error: Tensor) -> Tensor:
    """The way to move the inputs so that this error arrives larger."""
    sequence = sequence.clone().requires_grad_()
    parts = cells[0].size // cells[0].units
    state = torch.zeros(len(cells), parts, cells[0].units, dtype=torch.float64).requires_grad_()
    states = [state]
    for x in sequence:
        layers = []
        for cell, before in zip(cells, states[-1], strict=True):
            weights = cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh
            layers.append(torch.stack(cell_step(SMOOTH[cell.kind], x, tuple(before), *weights)))
            x = layers[-1][0]
        states.append(torch.stack(layers))
    error = error.view_as(state)
    (arrived,) = torch.autograd.grad(states[-1], states[-1 - lag], error, create_graph=True)
    return torch.autograd.grad(arrived, sequence, _rescaled(arrived.detach(), 0.0)[0])[0]


def _along(cells: tuple[CellWeights, ...], sequence: Tensor, lag: int) -> Product:
    """The Jacobian over the last `lag` steps, on the directions that it stretches most."""
    states = [Interval.full(cell.size, 0, 0) for cell in cells]
    stages: list[Stage] = []
    for step, values in enumerate(sequence):
        x, slopes = Interval.point(values), []
        for k, cell in enumerate(cells):
            nets = Interval.point(cell.nets(states[k], x).centre)
            if step >= len(sequence) - lag:
                slopes.append(cell.slopes(nets, states[k]))
            states[k] = Interval.point(cell.step(nets, states[k]).centre)
            x = states[k][: cell.units]
        stages += stack_stages(cells, slopes) if slopes else []
    # At a kink both slopes occur; the lower one is the one that autograd takes.
    lows = [stage.slope.low for stage in stages]
    return _through(stages, lows, _leading(stages, lows))


def _leading(stages: list[Stage], slopes: list[Tensor]) -> Product:
    """Orthonormal columns that hold the direction of most gain, by subspace iteration."""
    if stages[0].inputs <= 8 * _DIRECTIONS:
        return _identity(stages[0].inputs)
    columns = random(stages[0].inputs, _DIRECTIONS)
    for _ in range(2):
        columns = _through(stages, slopes, (columns, 0.0))[0]
        for stage, slope in zip(reversed(stages), reversed(slopes), strict=True):
            pulled = stage.read_transposed(slope[:, None] * stage.write_transposed(columns))
            columns = _rescaled(pulled, 0.0)[0]
        columns = torch.linalg.qr(columns).Q
    return columns, 0.0


def at_inputs(network: Network, samples: Iterable[Tensor]) -> float:
    """For real samples, by power iteration on the network's own derivative."""
    return max(_at_input(network, sample) for sample in samples)


@torch.enable_grad()
def _at_input(network: Network, sample: Tensor) -> float:
    x = sample.reshape(network.sample_shape(0) or ()).clone().requires_grad_()
    values = [x]
    for index, node in list(enumerate(network.nodes))[1:]:
        values.append(network.apply(index, [values[source] for source in node.inputs]))
    # Jᵀw is linear in w, so differentiating it in turn gives Jv.
    w = random(*values[-1].shape).requires_grad_()
    (pulled,) = torch.autograd.grad(values[-1], x, w, create_graph=True)
    v, found = pulled.detach(), -math.inf
    products = sum(
        value.numel() // len(weight) * weight.numel()
        for node, value in zip(network.nodes, values, strict=True)
        if (weight := node.tensors.get("weight")) is not None
    )
    for _ in range(min(max(POWER_WORK // (products + 1), 3), 100)):
        v, log = _rescaled(v, 0.0)
        if log == -math.inf:
            break
        (image,) = torch.autograd.grad(pulled, w, v / v.norm(), retain_graph=True)
        image, log = _rescaled(image, 0.0)
        last, found = found, max(found, log + math.log2(image.norm() + 1e-300))
        if not found - last > 1e-5:
            break
        (v,) = torch.autograd.grad(values[-1], x, image, retain_graph=True)
    return found
