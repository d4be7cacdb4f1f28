"""`predict` on folders: the builder's command in process, and the image's as a process."""

import base64
import os
import random
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import orjson
import pytest
from click.testing import CliRunner
from PIL import Image

from tests.preprocessing.pictures import saved
from tests.serving import folders
from tests.serving.folders import at_width
from tests.serving.process import PATIENCE
from torchcrate.builder.cli.predict import predict_command
from torchcrate.builder.errors import InputError, StepError
from torchcrate.serving.checks.startup import SelfCheckError
from torchcrate.serving.folder import ModelFolder
from torchcrate.serving.predict import files
from torchcrate.serving.predict.job import Job
from torchcrate.serving.predict.shard import WHOLE, Shard
from torchcrate.serving.runtimes.onnx_runtime import OnnxModel
from torchcrate.serving.server.config import Config
from torchcrate.serving.tasks.base import Options

IMAGES_COMMAND = [sys.executable, "-m", "torchcrate.serving.predict.main"]
HURRIED = {"INFERENCE_TIMEOUT": "1", "HOST": "127.0.0.1", "PORT": "0"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return folders.classifier(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def no_job(monkeypatch):
    monkeypatch.delenv("JOB_COMPLETION_INDEX", raising=False)


def noise(seed):
    return saved(Image.fromarray(np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)))


def write(top, contents):
    for name, content in contents.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(content)
    return top


def pictures(top, count):
    return write(top, {f"{number % 3}/{number:03}.png": noise(number) for number in range(count)})


def predict(*arguments, **variables):
    result = CliRunner().invoke(predict_command, list(map(str, arguments)), env=variables)
    return [orjson.loads(line) for line in result.stdout.splitlines()], result


def in_image(*arguments, prefix=(), **variables):
    command = [*prefix, *IMAGES_COMMAND, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    return [orjson.loads(line) for line in done.stdout.splitlines()], done


def names(lines, top):
    return [os.path.relpath(line["picture"], top) for line in lines]


def test_a_tree_as_people_have_it(model, tmp_path):
    good = ["B.JPG", "a/deep/er/1.png", "a/no suffix", "a/scan.2024", "line\nbreak.png", "猫.jpeg"]
    top = write(tmp_path / "top", {name: noise(seed) for seed, name in enumerate(good)})
    litter = [".DS_Store", "a/._1.png", "a/Thumbs.db", "Desktop.ini", "__MACOSX/1.png", ".git/1.png"]
    write(top, dict.fromkeys(litter, noise(0)))
    write(top, {"B.txt": b"0 0.5 0.5 1 1", "a/1.xml": b"<annotation/>", "LICENSE": b"MIT", "a/empty": b""})
    write(top, {"cut.png": noise(1)[:50], "empty.JPG": b"", "phone": b"\0\0\0\x18ftypheic\0\0\0\0"})
    os.mkfifo(top / "pipe.png")
    write(tmp_path / "outside", {"far.png": noise(9)})
    links = {"link.png": "B.JPG", "linked": "../outside", "gone": "nowhere", "self.png": "self.png"}
    for name, target in (links | {"a/deep/loop": "..", "up": "..", "../outside/back": "../top"}).items():
        (top / name).symlink_to(target)

    lines, result = predict(model, top)

    bad = ["cut.png", "empty.JPG", "gone", "phone", "self.png"]
    assert names(lines, top) == sorted([*good, *bad, "link.png", "linked/far.png"])
    assert names([line for line in lines if "error" in line], top) == bad
    for line in (line for line in lines if "error" not in line):
        assert folders.is_answer_to((top / line["picture"]).read_bytes(), line)
    assert isinstance(result.exception, InputError)
    assert result.exception.problem == (
        "8 answered, 5 failed, 14 skipped (hidden or system file: 4; hidden or system folder: 2; "
        "link to a folder above: 3; not a picture: 4; pipe, socket or device: 1)."
    )


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems refuse such names.")
def test_a_name_that_is_not_utf8(model, tmp_path):
    write(tmp_path, {os.fsdecode(b"caf\xe9.png"): noise(0), os.fsdecode(b"d\xe9j\xe0.png"): b"bad"})
    (good, bad), result = predict(model, tmp_path)
    assert good["picture"] == f"{tmp_path}/caf\\xe9.png" and folders.is_answer_to(noise(0), good)
    assert base64.b64decode(bad["picture_base64"]) == bytes(tmp_path) + b"/d\xe9j\xe0.png"
    assert isinstance(result.exception, InputError)


def test_batches_and_a_picture_that_fails_its_batch(model, tmp_path, monkeypatch):
    def run(self, batch, real=OnnxModel.run):
        sizes.append(len(batch))
        if (batch == 1).all(axis=(1, 2, 3)).any():
            raise RuntimeError("white")
        return real(self, batch)

    sizes = []
    monkeypatch.setattr(OnnxModel, "run", run)
    contents = {f"{number}.png": noise(number) for number in range(10)}
    write(tmp_path, contents | {"5.png": saved(Image.new("RGB", (4, 4), "white")), "1.txt": b"label"})
    lines, result = predict(model, tmp_path)
    assert sizes[-8:] == [4, 4, 1, 1, 1, 1, 1, 1]
    assert "white" in lines.pop(5)["error"] and isinstance(result.exception, StepError)
    del contents["5.png"]
    assert all(folders.is_answer_to(*pair) for pair in zip(contents.values(), lines, strict=True))


def test_nothing_is_answered_after_a_failed_self_check(tmp_path):
    model = folders.classifier(tmp_path / "model")
    np.savez(model / "expected.npz", logits=np.arange(10, dtype=np.float32))
    for path in (pictures(tmp_path / "top", 2), tmp_path / "top/0/000.png"):
        lines, result = predict(model, path)
        assert not lines and isinstance(result.exception, SelfCheckError)


def test_no_picture_is_an_error_but_an_empty_shard_is_none(model, tmp_path):
    write(tmp_path, {"notes.txt": b"words"})
    shards = [("--shard-count", 2, "--shard-index", index) for index in range(2)]
    for flags in ((), *shards):
        assert "There is no picture" in predict(model, tmp_path, *flags)[1].exception.problem
    write(tmp_path, {"one.png": noise(0)})
    runs = [predict(model, tmp_path, *flags) for flags in shards]
    assert sorted((len(lines), result.exit_code) for lines, result in runs) == [(0, 0), (1, 0)]


def test_shards_depend_on_neither_the_listing_nor_the_mount_nor_other_files(tmp_path, monkeypatch):
    @contextmanager
    def shuffled(path, real=os.scandir):
        with real(path) as listing:
            yield sorted(listing, key=lambda _: chance.random())

    def shards(top):
        found = (files.entries([top], Shard(index, 3)) for index in range(3))
        return [[os.path.relpath(entry.path, top) for entry in shard] for shard in found]

    chance, top = random.Random(0), pictures(tmp_path / "here", 60)
    before = shards(top)
    assert sorted(name for shard in before for name in shard) == sorted(
        str(file.relative_to(top)) for file in top.rglob("*.png")
    )
    assert min(map(len, before)) > 10
    moved = write(top.rename(tmp_path / "there"), {"0/0.png": noise(0)})
    monkeypatch.setattr(os, "scandir", shuffled)
    assert [[name for name in shard if name != "0/0.png"] for shard in shards(moved)] == before


@pytest.mark.parametrize(
    ("flags", "index", "words"),
    [
        ("--shard-index 1", None, "needs --shard-count"),
        ("--shard-count 2", None, "needs an index"),
        ("--shard-count 0", None, "1 or more"),
        ("--shard-count 2 --shard-index -1", None, "no shard -1"),
        ("--shard-count 2", "2", "must equal `completions`"),
        ("--draw drawn", None, "no folder"),
    ],
)
def test_refusals(model, tmp_path, flags, index, words):
    lines, result = predict(model, pictures(tmp_path, 1), *flags.split(), JOB_COMPLETION_INDEX=index)
    assert not lines and isinstance(result.exception, InputError) and words in result.exception.problem


def test_only_a_few_files_are_held_at_a_time(model, tmp_path, monkeypatch):
    def counted(*arguments, real=files.entries):
        for entry in real(*arguments):
            taken.append(entry.path)
            yield entry

    job, taken = Job(ModelFolder.open(model), [pictures(tmp_path, 200)], WHOLE, Config(threads=2)), []
    loaded = job.load("cpu")
    monkeypatch.setattr(files, "entries", counted)
    held = [len(taken) - done for done, _ in enumerate(job.outcomes(loaded, Options()))]
    assert len(held) == 200 and max(held) < 20


@pytest.mark.slow
def test_the_images_command_gives_the_same_lines_for_a_jobs_index(model, tmp_path):
    top = pictures(tmp_path, 20)
    lines, done = in_image(model, top, "--top-k", 2, TORCHCRATE_SHARD_COUNT="2", JOB_COMPLETION_INDEX="1")
    assert 0 < len(lines) < 20 and done.returncode == 0
    assert lines == predict(model, top, "--top-k", 2, "--shard-count", 2, "--shard-index", 1)[0]
    assert done.stderr.splitlines()[-1] == f"Shard 1 of 2: {len(lines)} answered, 0 failed, 0 skipped."


@pytest.mark.slow
def test_what_may_not_be_read_gets_a_line(model, tmp_path):
    top = pictures(tmp_path, 3)
    # Root reads everything, unless it gives that up.
    prefix = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    for name in ("0", "1/001.png"):
        (top / name).chmod(0)
    lines, done = in_image(model, top, prefix=prefix)
    (top / "0").chmod(0o700)
    assert names(lines, top) == ["0", "1/001.png", "2/002.png"] and done.returncode == 2
    assert ["Permission denied" in line.get("error", "") for line in lines] == [True, True, False]


@pytest.mark.slow
def test_a_gpu_image_does_not_fall_back_to_the_cpu(tmp_path):
    model = folders.classifier(tmp_path / "model", device="gpu")
    lines, done = in_image(model, pictures(tmp_path / "top", 1), CUDA_VISIBLE_DEVICES="")
    assert (lines, done.returncode) == ([], 1) and "No GPU can be used" in done.stderr


HOOKS = """
def postprocess(answer, outputs, picture):
    print("chatter")
    return [picture.width, 12 // (picture.width - 5)]
"""


def hooked(tmp_path, code):
    """A model with this postprocess hook, and pictures that are 4, 5 and 6 pixels wide."""
    model = folders.hooked(tmp_path / "model", code)
    files = {f"{side}.png": saved(Image.new("RGB", (side, 4))) for side in (4, 5, 6)}
    return model, write(tmp_path / "top", files)


def test_a_hook_that_refuses_without_a_reason_gives_an_error_line(tmp_path):
    lines, result = predict(*hooked(tmp_path, at_width(5, "raise PictureError")))
    assert ["error" in line for line in lines] == [False, True, False]
    assert isinstance(result.exception, InputError)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "width"),
    [
        (IMAGES_COMMAND, 5),
        ([sys.executable, "-c", "from torchcrate.builder.cli import main; main()", "predict"], 5),
        ([sys.executable, "-m", "torchcrate.serving.main"], 60),
    ],
)
def test_a_hook_that_hangs_ends_the_run_or_the_servers_start(tmp_path, command, width):
    model, top = hooked(tmp_path, at_width(width, "time.sleep(600)"))
    is_sample = width == 60
    done = subprocess.run(
        [*command, model, *([] if is_sample else [top])],
        env=os.environ | {f"TORCHCRATE_{name}": value for name, value in HURRIED.items()},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 1 and "hooks.py:5: postprocess did not finish" in done.stderr
    assert is_sample or str(top / "5.png") in done.stderr


def test_a_hook_may_print_and_fails_only_its_own_file(tmp_path):
    model, top = hooked(tmp_path, HOOKS)
    (first, failed, last), result = predict(model, top)
    assert (first["result"], last["result"]) == ([4, -12], [6, 12])
    assert "hooks.py:4" in failed["error"] and isinstance(result.exception, StepError)
    assert predict(model, top / "6.png")[0] == [[6, 12]]
