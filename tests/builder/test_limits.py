"""Small inputs that would take all memory or time are refused."""

import json
import sys

import pytest
import torch

from tests.sources.support import read_labels
from torchcrate.builder.errors import InputError
from torchcrate.builder.export.accuracy.names import folder_indices
from torchcrate.builder.image.lockfile import Lock
from torchcrate.builder.settings.resolve import GROUPS, from_keywords, resolve
from torchcrate.builder.sources.checkpoint.read import read_checkpoint
from torchcrate.builder.sources.labels import labels_from


@pytest.fixture
def read(tmp_path):
    def read(text, **flags):
        (path := tmp_path / "torchcrate.yaml").write_text(text)
        return resolve(GROUPS, flags, {}, path)

    return read


def multiplied(value, levels, times=10):
    for _ in range(levels):
        value = [value] * times
    return value


def inside_itself():
    value = {}
    value["labels"] = value
    return value


@pytest.mark.parametrize("key", ["model_args", "node_selector"])
@pytest.mark.parametrize("shape", ["[{}]", "{{<<: [{}]}}"])
def test_nested_aliases(read, key, shape):
    lines = [f"  a{n}: &a{n} " + shape.format(", ".join([f"*a{n - 1}"] * 10)) for n in range(1, 10)]
    with pytest.raises(InputError, match="limit of 1 MiB"):
        read("\n".join([f"{key}:", "  a0: &a0 {x: y}", *lines]))


def test_ordinary_aliases_and_merge_keys_work(read):
    (settings,) = read(
        "image_size: &side 64\nresize: *side\n"
        "model_args: &shared {width: 2, depths: &depths [1, 2]}\n"
        "forward_args: {<<: *shared, width: 3, again: *depths}\n"
    )
    assert settings.model.resize == (64, 64)
    assert settings.model.forward_args == {"width": 3, "depths": [1, 2], "again": [1, 2]}


@pytest.mark.parametrize(
    ("text", "flags", "said"),
    [
        ("mean: &a [*a]", {}, "contains itself"),
        ("model_args: &a {x: *a}", {}, "contains itself"),
        ("#" * 300_000, {}, "limit of 256 KiB"),
        ("", {"model_args": '{"a":' * 65 + "1" + "}" * 65}, "nested more than 64 deep"),
    ],
    ids=["list", "map", "size", "depth"],
)
def test_other_endless_settings(read, text, flags, said):
    with pytest.raises(InputError, match=said):
        read(text, **flags)


@pytest.mark.parametrize("make", [lambda: multiplied("x", 9), inside_itself], ids=["shared", "circular"])
def test_endless_python_values(make):
    with pytest.raises(InputError, match="The argument model_args"):
        from_keywords({"model_args": {"a": make()}})
    with pytest.raises(ValueError, match="nested more than 64 deep, or larger"):
        labels_from(make())


def test_a_matrix_is_counted_before_it_is_expanded(read):
    values = ",".join(map(str, range(1, 1001)))
    with pytest.raises(InputError, match=r"1000000000 variants \(1000 MODEL x .* limit is 1024"):
        read("", model=values, image_size=values, batch_size=values)
    with pytest.raises(InputError, match="limit of 16 MiB"):
        read(f"model_args: {{a: {'x' * 100_000}}}", batch_size=values)


def test_the_largest_matrix_and_repeated_values(read):
    values = ",".join(map(str, range(1, 33)))
    assert len(read("", image_size=values, batch_size=f"{values},{values}")) == 1024


@pytest.mark.parametrize("reader", [read_labels, Lock.read])
def test_a_huge_text_file(tmp_path, reader):
    with (path := tmp_path / "file").open("wb") as file:
        file.truncate(8 << 30)
    with pytest.raises(InputError, match="limit of 32 MiB"):
        reader(path)
    path.unlink()


def test_one_long_row_among_many_labels(tmp_path):
    (path := tmp_path / "labels.csv").write_text("a," * 30_000 + "\na" * 30_000)
    with pytest.raises(InputError, match="limit of 10,000,000 cells"):
        read_labels(path)


def test_a_checkpoint_that_repeats_its_containers(tmp_path):
    state = {"weight": torch.ones(1)}
    torch.save({"model": state, "same": state, "log": multiplied(0.5, 8, 20)}, path := tmp_path / "a.pt")
    assert list(read_checkpoint(path).tensors) == ["model.weight", "same.weight"]
    torch.save(multiplied(state, 7, 20), path)
    with pytest.raises(InputError, match="limit of 200,000 entries"):
        read_checkpoint(path)


def test_matching_folders_to_classes_takes_linear_time(tmp_path):
    def calls(count):
        labels = tuple(f"class {index}" for index in range(count))
        folders = [f"Class_{index}" for index in reversed(range(count))]
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            indices = folder_indices(folders, labels, count, tmp_path)
        finally:
            sys.setprofile(None)
        assert indices == {name: int(name[6:]) for name in folders}
        return len(events)

    assert calls(300) < 15 * calls(30)


def test_the_classes_of_a_large_data_set_are_within_the_limits(tmp_path):
    names = [f"a class with the number {index}" for index in range(21_843)]
    (path := tmp_path / "labels.json").write_text(json.dumps(names))
    assert read_labels(path) == tuple(names)
    assert from_keywords({"model_args": {"names": names}}).model.model_args == {"names": names}
