import logging

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import REPOSITORY
from torchcrate.builder.errors import InputError
from torchcrate.builder.settings.resolve import GROUPS, fields_of, resolve
from torchcrate.builder.workflows import report

EVERY_KEY = [key for group in GROUPS for key in fields_of(group)]


@pytest.fixture
def read(tmp_path):
    def read(flags=None, environment=None, file=None):
        path = tmp_path / "torchcrate.yaml"
        if file is not None:
            path.write_bytes(file.encode() if isinstance(file, str) else file)
        variants = resolve(GROUPS, flags or {}, environment or {}, None if file is None else path)
        return variants[0] if len(variants) == 1 else variants

    return read


def test_flag_then_prefixed_then_bare_then_file_then_default(read):
    environment = {"TORCHCRATE_BATCH_SIZE": "4", "BATCH_SIZE": "3"}
    file = "batch_size: 2"
    assert read({"batch_size": "5"}, environment, file).model.batch_size == 5
    assert read({}, environment, file).model.batch_size == 4
    assert read({}, {"BATCH_SIZE": "3"}, file).model.batch_size == 3
    assert read({}, {"BATCH_SIZE": " "}, file).model.batch_size == 2
    assert read().model.batch_size == 1


def test_shows_origins_and_warns_when_a_bare_variable_beats_the_file(read, caplog):
    with caplog.at_level(logging.INFO, "torchcrate"):
        read({"package_index": "https://me:secret@host/simple"}, {"TAG": "ci"}, "tag: v1\nmodel: resnet18")
    assert "TAG=ci (variable)" in caplog.text
    assert "MODEL=resnet18 (" in caplog.text
    assert "The variable TAG overrides `tag: v1`" in caplog.text
    assert "secret" not in caplog.text


def test_name_comes_from_make_but_not_from_the_shell(read):
    assert read({}, {"NAME": "DESKTOP-1"}).model.name is None
    assert read({}, {"NAME": "cats", "TORCHCRATE_MAKE_ARGUMENTS": "MODEL NAME"}).model.name == "cats"


def test_model_name_is_another_word_for_model(read):
    assert read({}, {"MODEL_NAME": "resnet18"}).model.model == "resnet18"
    assert read(file="MODEL_NAME: resnet18").model.model == "resnet18"


def test_the_servers_device_is_no_build_setting(read):
    assert read({}, {"TORCHCRATE_DEVICE": "cpu"}).model.device == "gpu"


@pytest.mark.parametrize(
    ("text", "size"), [("224", (224, 224)), ("224x224", (224, 224)), (" 160 X 320\r", (160, 320))]
)
def test_spellings_of_a_size(read, text, size):
    assert read({"image_size": text}).model.image_size == size


@pytest.mark.parametrize("text", ["0", "-1", "22.5", "abc", "224x", "1x2x3", "99999", "1e3", "٢٢٤", ","])
@pytest.mark.parametrize("key", ["image_size", "batch_size"])
def test_a_bad_size_names_setting_value_and_remedy(read, key, text):
    with pytest.raises(InputError) as refusal:
        read({}, {key.upper(): text})
    assert f"{key.upper()}={text!r}" in str(refusal.value)
    assert "Give a whole number" in str(refusal.value)


def test_all_mistakes_are_told_together(read):
    with pytest.raises(InputError, match=r"(?s)BATCH_SIZE.*TAG"):
        read({"batch_size": "x", "tag": "a b"})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_the_file_as_editors_save_it(read, encoding, newline):
    text = newline.join(
        ["# größe", "model: resnet18", "Image-Size: 160 ", "tag: 1.10", "cuda: 12.6", "labels:"]
    )
    settings = read(file=text.encode(encoding))
    assert (settings.model.model, settings.model.image_size) == ("resnet18", (160, 160))
    assert (settings.image.tag, settings.image.cuda) == ("1.10", "12.6")


def test_factory_arguments_keep_their_types(read):
    assert read(file="model_args: {classes: 3, big: true}").model.model_args == {"classes": 3, "big": True}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("batchsize: 2", "Did you mean batch_size"),
        ("model: a\nmodel: b", "again on line 2"),
        ("model: a\nMODEL_NAME: b", "twice"),
        ("MODEL=resnet50", "not a list of settings"),
        ("model: a\n\tbatch_size: 2", "line 2"),
        ("model: caf\xe9".encode("cp1252"), "not in UTF-8"),
        ("model: a".encode("utf-16-le"), "UTF-16"),
        ("model: &a [*a]", "contains itself"),
    ],
)
def test_a_bad_file_names_the_cause(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(file=text)


def test_lists_make_a_matrix_without_repeats(read):
    variants = read(
        {"model": "resnet18, resnet50", "image_size": "160,224,224x224"}, file="batch_size: [1, 8]"
    )
    found = [(v.model.model, v.model.image_size[0], v.model.batch_size) for v in variants]
    assert found == [(m, s, b) for m in ("resnet18", "resnet50") for s in (160, 224) for b in (1, 8)]


def test_the_next_command_repeats_what_was_typed(read, monkeypatch):
    settings = read({"model": "my net.py:make", "require_gpu": True}, {"BATCH_SIZE": "2"}, "tag: v1")
    assert report.next_command("push", settings, registry="r.io") == (
        "torchcrate push --model 'my net.py:make' --batch-size 2 --require-gpu --registry r.io"
    )
    monkeypatch.setenv("TORCHCRATE_MAKE_ARGUMENTS", "")
    assert (
        report.next_command("run", settings)
        == "make run MODEL='my net.py:make' BATCH_SIZE=2 REQUIRE_GPU=True"
    )


@given(st.dictionaries(st.sampled_from(EVERY_KEY), st.text(max_size=12), max_size=4))
def test_any_text_is_accepted_or_refused_cleanly(flags):
    try:
        assert resolve(GROUPS, flags, {}, None)
    except InputError as refusal:
        assert any(key.upper() in str(refusal) for key in flags)


@given(st.integers(1, 4096), st.integers(1, 4096), st.sampled_from(["{}x{}", " {} x {}\r", "{}X{}"]))
def test_sizes_come_back_as_typed(height, width, spelling):
    [settings] = resolve(["model"], {}, {"IMAGE_SIZE": spelling.format(height, width)}, None)
    assert settings.model.image_size == (height, width)


def test_every_setting_is_documented():
    manual = "".join(page.read_text() for page in (REPOSITORY / "docs").glob("*.md"))
    assert [key for key in EVERY_KEY if f"`{key.upper()}" not in manual] == []
