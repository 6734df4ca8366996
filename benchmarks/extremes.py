"""Every verb on a usual input and on one ten times as large, through Python and the command."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from timing import duration, machine, race, table
from torch import nn

import gradreach

Job = Callable[[], object]


def tower(depth: int) -> tuple[nn.Module, torch.Tensor]:
    layers = (module for _ in range(depth) for module in (nn.Linear(32, 32), nn.Tanh()))
    return nn.Sequential(*layers), torch.randn(32, 32)


def sequence(steps: int) -> tuple[nn.Module, torch.Tensor, Callable]:
    return nn.LSTM(4, 16), torch.randn(steps, 4, 4), lambda out: out[0][-1].square().mean()


class Looped(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.GRUCell(4, 16)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        state = None
        for step in x:
            state = self.cell(step, state)
        return state


def looped(steps: int) -> tuple[nn.Module, torch.Tensor]:
    return Looped(), torch.randn(steps, 4, 4)


def watched(steps: int, log: Path) -> None:
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)), torch.randn(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    log.unlink(missing_ok=True)
    with gradreach.watch(model, optimizer, log=log):
        for _ in range(steps):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()


def python_rows(folder: Path) -> Iterator[list[str]]:
    def on(verb: Callable, build: Callable) -> Callable[[int], Job]:
        return lambda size: partial(verb, *build(size))

    def page(build: Callable) -> Callable[[int], Job]:
        return lambda size: partial(gradreach.check(*build(size)).save, folder / "report.html")

    def near(steps: int) -> Job:
        layer, x, _ = sequence(steps)
        return partial(gradreach.certify, layer, around=x, radius=1e-3)

    verbs = gradreach.measure, gradreach.check, gradreach.repair
    models = (tower, 200, "layers"), (sequence, 10_000, "LSTM steps"), (looped, 200, "cell steps")
    jobs = [(v.__name__, on(v, build), size, unit) for v in verbs for build, size, unit in models]
    jobs += [
        ("certify", on(gradreach.certify, lambda depth: tower(depth)[:1]), 200, "layers"),
        ("certify, around", near, 100, "LSTM steps"),
        ("HTML page", page(tower), 200, "layers"),
        ("HTML page", page(sequence), 10_000, "LSTM steps"),
        ("watch", lambda n: partial(watched, n, folder / f"{n}.jsonl"), 10_000, "training steps"),
        (
            "read_log",
            lambda n: partial(gradreach.read_log, folder / f"{n}.jsonl"),
            10_000,
            "records",
        ),
    ]
    for name, job, size, unit in jobs:
        torch.manual_seed(0)
        usual, large = race(job(size), job(10 * size), rounds=2, budget=2)
        sizes = f"{size:,} and {10 * size:,} {unit}"
        yield [name, sizes, duration(usual), duration(large), f"{large / usual:.1f}"]


def command_rows(folder: Path) -> Iterator[list[str]]:
    (folder / "models.py").write_text(
        f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n"
        "from extremes import sequence, tower\n"
        "small, deep, long = lambda: tower(20), lambda: tower(2000), lambda: sequence(100_000)\n"
        "if __name__ == '__main__':\n"
        "    model, x = deep()\n"
        "    model(x).square().mean().backward()\n"
    )
    torch.save(nn.RNN(8, 128).state_dict(), folder / "rnn.pt")
    torch.save(nn.LSTM(256, 256, 2).state_dict(), folder / "lstm.pt")
    commands = ["--help", "demo", "check models.py:small", "check models.py:deep"]
    commands += [
        "check models.py:long",
        "run models.py",
        "repair models.py:small -o out.safetensors",
    ]
    commands += ["certify rnn.pt", "certify lstm.pt", "report 100000.jsonl"]
    for command in commands:
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-m", "gradreach", *command.split()], cwd=folder, capture_output=True
        )
        assert done.returncode < 2, done.stderr.decode()
        yield [f"`gradreach {command}`", duration(time.perf_counter() - start)]


if __name__ == "__main__":
    print(machine())
    with tempfile.TemporaryDirectory() as name:
        header = ["Verb", "Sizes", "Usual", "Ten times", "Ratio"]
        table("Through Python", header, python_rows(Path(name)))
        table("Through the command", ["Command", "Time"], command_rows(Path(name)))
