import json
import math

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import save_file

from tests.models.tiny import classifier
from tests.sources.support import refusal
from torchcrate.builder.cli.compare import compare_command
from torchcrate.builder.sources.checkpoint.compare import compare_files
from torchcrate.builder.sources.state_dict import differences, digest

STATE = classifier().state_dict()


@pytest.fixture
def saved(tmp_path):
    def saved(content):
        torch.save(content, path := tmp_path / f"file {len(list(tmp_path.iterdir()))}.pt")
        return path

    return saved


def behind(prefix, state=STATE):
    return {prefix + key: value for key, value in state.items()}


def test_each_kind_of_difference():
    ones, nan = torch.ones(2), torch.tensor([1, math.nan])
    left = {"same": nan, "value": ones, "shape": ones, "type": ones, "nan": ones, "gone": ones}
    right = {
        "same": nan,
        "value": torch.tensor([1.25, 0.5]),
        "shape": ones[None],
        "type": ones.half(),
        "nan": nan,
    }
    assert list(map(str, differences(left, right | {"new": ones}))) == [
        "value: differs by up to 0.5",
        "shape: shape [2] against [1, 2]",
        "type: differs by up to 0, float32 against float16",
        "nan: differs by up to inf",
        "gone: only in the first",
        "new: only in the second",
    ]


def test_ignoring():
    left = dict.fromkeys(["fc.weight", "fc2.weight", "a.fc.weight", "a.count"], torch.ones(1))
    assert [each.key for each in differences(left, {}, ["fc", "*.count"])] == ["fc2.weight", "a.fc.weight"]
    assert len(differences(left, {}, "fc.weight")) == 3


def test_the_digest_is_of_names_and_values():
    assert digest(STATE) == digest(dict(reversed(STATE.items())))
    assert digest(STATE) != digest({**STATE, "fc.bias": STATE["fc.bias"].flip(0)}) != digest(behind("a."))


def test_the_same_weights_however_they_were_saved(saved, tmp_path):
    save_file(STATE, safetensors := tmp_path / "weights.safetensors")
    torch.jit.script(classifier()).save(scripted := tmp_path / "scripted.pt")
    optimizer = {"state": {str(index): torch.ones(1) for index in range(20)}}
    files = [
        safetensors,
        scripted,
        saved({"model": behind("module._orig_mod."), "optimizer": optimizer}),
        saved({"state_dict": {**behind("net."), "loss.weight": torch.ones(1)}}),
    ]
    other = saved({"state_dict": {**STATE, "fc.bias": STATE["fc.bias"] + 1}})
    for file in files:
        assert all(compare_files(file, each) == [] for each in files)
        for pair in ((file, other), (other, file)):
            assert [(each.key, round(each.largest, 5)) for each in compare_files(*pair)] == [("fc.bias", 1)]


def test_keys_on_one_side_are_never_dropped(saved):
    more = saved({**STATE, "head.weight": torch.ones(1), "temperature": torch.ones(1)})
    for pair in ((saved(STATE), more), (more, saved(STATE))):
        assert [each.key for each in compare_files(*pair)] == ["head.weight", "temperature"]
    assert len(compare_files(saved({"a": torch.ones(1)}), saved({"b": torch.ones(1)}))) == 2


def test_choosing_among_several_sets(saved, said):
    both = saved({"ema": classifier(seed=1).state_dict(), "model": STATE})
    assert compare_files(both, saved(STATE)) == [] and "--key-a ema" in said.text
    assert compare_files(both, both, keys=(None, "ema"))
    assert "no file" in refusal(compare_files, both, "absent.pt")


@pytest.mark.slow
def test_an_exported_program(saved, tmp_path):
    torch.export.save(
        torch.export.export(classifier(), (torch.ones(2, 3, 8, 8),)), path := tmp_path / "a.pt2"
    )
    assert compare_files(path, saved(STATE)) == []
    assert "fc.bias" in [each.key for each in compare_files(path, saved(classifier(seed=1).state_dict()))]


def test_onnx_files(tmp_path):
    from onnx import helper, numpy_helper, save

    for name, bias in (("a", STATE["fc.bias"]), ("b", -STATE["fc.bias"])):
        graph = helper.make_graph([], "net", [], [], [numpy_helper.from_array(bias.numpy(), "fc.bias")])
        save(helper.make_model(graph, producer_name="pytorch"), tmp_path / name)
    assert compare_files(tmp_path / "a", tmp_path / "a") == []
    assert [each.key for each in compare_files(tmp_path / "a", tmp_path / "b")] == ["fc.bias"]


def test_the_command(saved, workers_here):
    def run(*arguments):
        return CliRunner().invoke(compare_command, list(map(str, arguments)))

    left, right = (
        saved(STATE),
        saved(classifier(num_classes=3).state_dict() | {"fc.bias": STATE["fc.bias"] + 2}),
    )
    result = run(left, right)
    assert result.exit_code == 1
    assert [" ".join(line.split()) for line in result.stdout.splitlines()[1:]] == [
        "fc.weight float32 [10, 8] float32 [3, 8] shapes differ",
        "fc.bias float32 [10] float32 [10] 2",
        "2 of 8 tensors differ.",
    ]
    result = run(left, right, "--ignore", "fc.weight", "--ignore", "fc.bias", "--json")
    assert result.exit_code == 0 and json.loads(result.stdout)["compared"] == 6
