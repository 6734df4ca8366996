import argparse
import collections
import dataclasses
import datetime
import enum
import io
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from gradreach import GradreachError, certify
from gradreach.targets.checkpoints import recurrent_layers


def model():
    return nn.ModuleDict(
        {
            "encoder": nn.GRU(3, 4, 2, bidirectional=True),
            "memory": nn.LSTM(3, 6, proj_size=2, bias=False),
            "cell": nn.LSTMCell(3, 4),
            "plain": nn.RNN(3, 5),
            "head": nn.Linear(4, 1),
        }
    )


@pytest.mark.parametrize("suffix", [".safetensors", ".pt", ".ckpt"])
def test_layers_are_found_as_people_save_them(suffix, tmp_path):
    saved, path = model().half(), tmp_path / f"model{suffix}"
    state = {f"module._orig_mod.{key}": value for key, value in saved.state_dict().items()}
    if suffix == ".safetensors":
        save_file(state, path)
    else:
        checkpoint = {
            "epoch": 3,
            "state_dict": state,
            "optimizer_states": [{"step": torch.ones(1)}],
        }
        torch.save(checkpoint, path, _use_new_zipfile_serialization=suffix == ".ckpt")
    layers = {layer.name: layer for layer in recurrent_layers(path)}
    assert set(layers) == {"encoder", "memory", "cell", "plain"}
    for name, layer in layers.items():
        assert repr(layer.module) == repr(saved[name])
        for ours, theirs in zip(layer.module.parameters(), saved[name].parameters(), strict=True):
            assert torch.equal(ours, theirs.float())
    assert (
        certify(layers["plain"].module, lag=3).log10_upper
        == certify(saved["plain"], lag=3).log10_upper
    )


def test_a_file_from_a_gpu_loads_and_takes_the_activation(tmp_path):
    buffer, path = io.BytesIO(), tmp_path / "gpu.pth"
    torch.save(nn.RNN(2, 3).state_dict(), buffer)
    with zipfile.ZipFile(buffer) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            content = source.read(name)
            if name.endswith("data.pkl"):
                assert b"\x03\x00\x00\x00cpu" in content
                content = content.replace(b"\x03\x00\x00\x00cpu", b"\x06\x00\x00\x00cuda:0")
            target.writestr(name, content)
    (layer,) = recurrent_layers(path, "relu")
    assert (layer.name, layer.module.nonlinearity) == ("", "relu")


def cut_off(save):
    def write(path):
        save(nn.RNN(2, 3).state_dict(), path)
        path.write_bytes(path.read_bytes()[:-40])

    return write


@pytest.mark.parametrize(
    ("name", "write", "words"),
    [
        ("a.pt", lambda path: None, "no such file"),
        ("a.pt", lambda path: path.write_bytes(b""), "empty"),
        ("a.pt", lambda path: path.write_text("hello, world"), "not a file of PyTorch weights"),
        ("a.pt", cut_off(torch.save), "cut off"),
        ("a.safetensors", cut_off(save_file), "cut off"),
        ("a.pt", lambda path: torch.save(nn.RNN(2, 3), path), "RNN.*state_dict"),
        ("a.pt", lambda path: torch.save(nn.Linear(2, 3).state_dict(), path), "no weights of"),
        ("a.pt", lambda path: torch.save([torch.ones(1)], path, pickle_protocol=4), "protocol 4"),
    ],
)
def test_a_bad_file_gets_one_line(name, write, words, tmp_path):
    write(tmp_path / name)
    with pytest.raises(GradreachError, match=f"{name}.*{words}") as caught:
        recurrent_layers(tmp_path / name)
    assert "\n" not in str(caught.value)


@dataclasses.dataclass
class Settings:
    rate: float = 0.1


class Options(dict):
    pass


class Kind(enum.Enum):
    PLAIN = 1


def collate(batch):
    return batch


@pytest.mark.parametrize("zipped", [True, False])
def test_what_people_save_beside_the_weights_is_passed_over(zipped, tmp_path):
    layer = nn.GRU(2, 3)
    extras = [
        *(argparse.Namespace(out=Path("runs")), Settings(), Options(a=1), Kind.PLAIN, collate),
        *(np.float64(0.5), np.arange(3), datetime.datetime(2020, 1, 1), range(3)),
        *(collections.defaultdict(list, a=[1]), collections.deque([1, 2])),
        torch.optim.Adam(layer.parameters()),
        *[nn.MSELoss()] * zipped,  # the older format stores a module's source, which is refused
    ]
    checkpoint = Options(extras=extras, state_dict=layer.state_dict())
    torch.save(checkpoint, tmp_path / "a.ckpt", _use_new_zipfile_serialization=zipped)
    allowed = torch.serialization.get_safe_globals()
    (found,) = recurrent_layers(tmp_path / "a.ckpt")
    assert torch.equal(found.module.weight_hh_l0, layer.weight_hh_l0)
    assert set(torch.serialization.get_safe_globals()) == set(allowed)


@pytest.mark.parametrize("call", [os.mkdir, Path.mkdir, open])
def test_a_file_that_would_run_code_is_refused(call, tmp_path):
    class Active:
        def __reduce__(self):
            return call, (tmp_path / "made", *"w" * (call is open))

    torch.save({"state_dict": nn.RNN(2, 3).state_dict(), "more": Active()}, tmp_path / "a.pt")
    with pytest.raises(GradreachError, match="would run code"):
        recurrent_layers(tmp_path / "a.pt")
    assert not (tmp_path / "made").exists()


def test_only_pytorchs_own_layers_get_a_proof(command, tmp_path):
    parts = {"plain": nn.RNN(2, 3), "own": nn.RNNCell(2, 3)}
    model = nn.ModuleDict(parts | {"both": nn.RNN(2, 3, 2, bidirectional=True)})
    model.own.norm = nn.LayerNorm(3)
    torch.save(model.state_dict() | {"torn.weight_hh_l0": torch.ones(2, 2)}, tmp_path / "a.pt")
    document = command("certify a.pt --lag 3 --json").json
    assert [result["title"] for result in document["results"]] == ["plain", "both.l0", "both.l1"]
    own, torn = document["notes"]
    assert "`own`" in own and "`norm.weight`" in own and "incomplete" in torn
    upper = nn.RNN(6, 3, bidirectional=True)
    state = {k.replace("l1", "l0"): v for k, v in model.both.state_dict().items() if "l1" in k}
    upper.load_state_dict(state)
    assert document["results"][2]["log10_upper"] == pytest.approx(certify(upper, lag=3).log10_upper)
    assert command("certify a.pt --module own").refused("`own` in a.pt")
    assert "assumes tanh" in command("certify a.pt --module plain --lag 3 --input-range 0 1").out
