import ast
import itertools
import math
from fractions import Fraction
from pathlib import Path

import mpmath
import pytest
import torch
from bounds.oracles import residual
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn

from gradreach import GradreachError, certify, verify
from gradreach.bounds import checker
from gradreach.bounds.checker import files, norms
from gradreach.bounds.checker.ellipsoid import chain_norm
from gradreach.layers.intervals import Interval
from gradreach.layers.ranges import CURVES
from gradreach.layers.stages import Stage

SUBJECTS = {
    "residual": lambda: certify(residual(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 4))),
    "rnn": lambda: certify(nn.RNN(2, 8), lag=10),
    "gru": lambda: certify(nn.GRU(2, 4), lag=6, around=torch.randn(6, 1, 2), radius=0.01),
}


def rewritten(path, change, seal=True):
    """A changed copy. Sealed with a fresh digest, only the mathematics can reject it."""
    with safe_open(path, "pt") as file:
        tensors, metadata = {key: file.get_tensor(key) for key in file.keys()}, file.metadata()  # noqa: SIM118
    tensors = {name: change(name, tensor.clone()) for name, tensor in tensors.items()}
    if seal:
        metadata["sha256"] = files.digest(tensors, metadata)
    save_file(tensors, path.with_suffix(".changed"), metadata)
    return path.with_suffix(".changed")


@pytest.mark.parametrize("subject", SUBJECTS)
def test_a_changed_weight_claim_or_witness_is_rejected(subject, tmp_path):
    path = tmp_path / "proof.safetensors"
    SUBJECTS[subject]().save(path)
    assert verify(rewritten(path, lambda name, tensor: tensor))
    changes = [
        ("weights.", lambda tensor: tensor * 1.02),
        ("weights.", lambda tensor: tensor * math.nan),
        ("weights.", lambda tensor: tensor[:-1]),
        ("claim.log10_upper", lambda tensor: torch.cat([tensor[:-1], tensor[-1:] - 1e-5])),
        ("claim.log10_upper", lambda tensor: tensor * math.nan),
        ("claim.log10_lower", lambda tensor: tensor.clamp(min=-50) + 1e-5),
        ("claim.log10_rate", lambda tensor: tensor.clamp(max=50) - 1e-5),
        ("witness.", lambda tensor: tensor - 3),
        ("witness.", lambda tensor: tensor * math.nan),
        ("witness.", lambda tensor: tensor[:-1]),
        *[("inputs.high", lambda tensor: tensor + 0.01)] * (subject == "gru"),
    ]
    for prefix, change in changes:
        assert not verify(
            rewritten(path, lambda n, t, p=prefix, c=change: c(t) if n.startswith(p) else t)
        )
    assert not verify(
        rewritten(path, lambda n, t: t + n.startswith("claim.log10_upper"), seal=False)
    )


def test_a_file_that_is_no_certificate_is_named(tmp_path):
    path = tmp_path / "proof.safetensors"
    certify(nn.Linear(2, 2)).save(path)
    for content in path.read_bytes()[:-9], b"", b"not a certificate at all":
        path.write_bytes(content)
        with pytest.raises(GradreachError, match=r"proof\.safetensors.* (damaged|empty)"):
            verify(path)
    for metadata, words in (
        (None, "not a certificate"),
        ({"format": files.FORMAT, "version": "9"}, "version"),
    ):
        save_file({"weight": torch.ones(1)}, path, metadata)
        with pytest.raises(GradreachError, match=words):
            verify(path)
    for given, words in (
        (tmp_path / "missing", "no such file"),
        (tmp_path, "folder"),
        (None, "path"),
    ):
        with pytest.raises(GradreachError, match=words):
            verify(given)


def test_the_checker_and_the_search_share_only_the_layers():
    for part in "checker", "search":
        allowed = (
            f"gradreach.bounds.{part}",
            "gradreach.layers",
            "gradreach.errors",
            "gradreach.files",
        )
        for source in (Path(checker.__file__).parents[1] / part).glob("*.py"):
            for node in ast.walk(ast.parse(source.read_text())):
                if isinstance(node, ast.ImportFrom) and node.module.startswith("gradreach"):
                    assert node.module.startswith(allowed), source


def exactly_positive_definite(matrix):
    rows = [[Fraction(value) for value in row] for row in matrix.tolist()]
    while rows:
        (pivot, *top), *rest = rows
        if pivot <= 0:
            return False
        rows = [[v - row[0] * t / pivot for v, t in zip(row[1:], top, strict=True)] for row in rest]
    return True


def test_a_matrix_that_only_rounding_makes_definite_is_not_factored():
    fooled = 0
    for _ in range(100):
        thin = torch.randn(5, 4, dtype=torch.float64)
        matrix = (thin @ thin.T + (thin @ thin.T).T) / 2
        if not exactly_positive_definite(matrix):
            fooled += not torch.linalg.cholesky_ex(matrix).info
            with pytest.raises(norms.Unproved):
                norms.factor_within(matrix, 0.0)
    assert fooled


@mpmath.workdps(60)
def test_any_multipliers_give_a_true_bound_or_none():
    """Against every corner of the slopes in 60 digits, on badly scaled weights that cancel."""
    proved, both = 0, torch.arange(2)
    for trial in range(40):
        scales = 10 ** (3 * torch.randn(2, 1, dtype=torch.float64))
        first = torch.randn(2, 2, dtype=torch.float64) * scales
        weights = [first, torch.linalg.inv(first)]
        width = [0, 1e-13, 1e-3, 1][trial % 4]
        slope = Interval.full(2, 1 - width, 1)
        stages = [Stage(2, 2, weight, both, both, both, slope) for weight in weights]

        def choose(stage, y, exponent):
            return y.norm(dim=1).log2() * 2 + 2 * exponent + 1 + 2 * torch.randn(2)

        bound = chain_norm(stages, choose)
        proved += bound < math.inf
        a, b = (mpmath.matrix(weight.tolist()) for weight in weights)
        for d in itertools.product([1 - width, 1], repeat=4):
            product = mpmath.diag(d[:2]) * b * mpmath.diag(d[2:]) * a
            assert max(mpmath.svd_r(product, compute_uv=False)) <= mpmath.mpf(2) ** bound
    assert proved > 20


@pytest.mark.parametrize(
    ("name", "options"), [*((name, ()) for name in CURVES), ("gelu", ("tanh",))]
)
def test_ranges_hold_every_value_and_slope(name, options):
    curve = CURVES[name](*options)
    low = 4 * torch.randn(60, dtype=torch.float64)
    box = Interval(low, low + 10 ** torch.linspace(-6, 1.3, 60))
    x = torch.lerp(box.low, box.high, torch.linspace(0, 1, 501, dtype=torch.float64)[:, None])
    y = curve.apply(x.requires_grad_())
    (slopes,) = torch.autograd.grad(y.sum(), x)
    for true, bounds in (y, curve.values(box)), (slopes, curve.slopes(box)):
        assert ((bounds.low - 1e-15 <= true) & (true <= bounds.high + 1e-15)).all()
        assert (bounds.high - bounds.low <= true.amax(0) - true.amin(0) + 0.05).all()


@mpmath.workdps(40)
def test_the_turning_points_are_exact():
    sigmoid, c = mpmath.sigmoid, mpmath.sqrt(2 / mpmath.pi)
    exact = [
        (CURVES["gelu"](), lambda x: x * mpmath.ncdf(x)),
        (CURVES["gelu"]("tanh"), lambda x: x * (1 + mpmath.tanh(c * (x + 0.044715 * x**3))) / 2),
        (CURVES["silu"](), lambda x: x * sigmoid(x)),
        (CURVES["mish"](), lambda x: x * mpmath.tanh(mpmath.log1p(mpmath.exp(x)))),
    ]
    for curve, function in exact:
        for turn, order in zip(curve.turns, (1, 2, 2), strict=True):
            assert abs(mpmath.diff(function, turn, order)) < 1e-12
