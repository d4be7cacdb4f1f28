import pytest

from torchcrate.builder.errors import InputError
from torchcrate.builder.settings.resolve import resolve


def read(flags=None, environment=None, file=None):
    return resolve(["deploy"], flags or {}, environment or {}, file)[0].deploy


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("image", "Team/Model Name"),
        ("namespace", "Vision"),
        ("namespace", "a\nkind: Secret"),
        ("namespace", "n" * 64),
        ("replicas", "0"),
        ("replicas", "two"),
        ("gpus", "-1"),
        ("gpus", "0.5"),
        ("cpu", "0"),
        ("cpu", "2 cores"),
        ("memory", "512"),
        ("memory", "512m"),
        ("memory", "0Gi"),
        ("max_surge", "150%"),
        ("max_surge", "-1"),
        ("rollout_deadline", "0"),
        ("rollout_deadline", "soon"),
        ("node_selector", "gpu"),
        ("node_selector", "a=b c"),
        ("node_selector", "a=1,a=2"),
        ("node_selector", "a=" + "b" * 64),
        ("node_selector", "{a: b}"),
        ("runtime_class", "nvidia_runtime"),
        ("pull_secret", "--all"),
        ("pull_secret", "s" * 254),
        ("token_secret", "name:"),
        ("token_secret", "name:.."),
    ],
)
def test_what_kubernetes_would_refuse_is_refused_first(key, value):
    with pytest.raises(InputError, match=f"^{key.upper()}="):
        read({key: value})


def test_an_autoscaler_needs_room():
    with pytest.raises(InputError, match="MAX_REPLICAS=2 is below REPLICAS=3"):
        read({"replicas": "3", "max_replicas": "2"})


@pytest.mark.parametrize("written", ["zone=a, spot=true", "[zone=a, spot=true]", "{zone: a, spot: true}"])
def test_node_labels_in_the_file(tmp_path, written):
    file = tmp_path / "torchcrate.yaml"
    file.write_text(f"node_selector: {written}\nimage: team/model:1.10\n")
    settings = read(file=file)
    assert (settings.node_selector, settings.image) == ((("spot", "true"), ("zone", "a")), "team/model:1.10")


def test_common_variables_count_only_as_make_arguments():
    exported = {
        "IMAGE": "ci:1",
        "CPU": "x86_64",
        "MEMORY": "lots",
        "TOKEN_SECRET": "abc",
        "PULL_SECRET": "{}",
    }
    assert read(environment=exported) == read()
    assert read(environment=exported | {"TORCHCRATE_MAKE_ARGUMENTS": "IMAGE"}).image == "ci:1"
