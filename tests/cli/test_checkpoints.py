import io
import zipfile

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
        assert (layer.note is not None) == (name == "plain")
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
    assert (layer.name, layer.module.nonlinearity, layer.note) == ("", "relu", None)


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
        ("a.pt", lambda path: torch.save({"weight_hh_l0": torch.ones(2, 2)}, path), "incomplete"),
    ],
)
def test_a_bad_file_gets_one_line(name, write, words, tmp_path):
    write(tmp_path / name)
    with pytest.raises(GradreachError, match=f"{name}.*{words}") as caught:
        recurrent_layers(tmp_path / name)
    assert "\n" not in str(caught.value)
