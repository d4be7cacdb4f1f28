"""The main job, for real: ResNet-50 in the CUDA image."""

import json
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.image.support import cache_with, derive, remove, shell
from tests.support import REFERENCE, torchcrate, torchcrate_json
from torchcrate.builder import cache
from torchcrate.builder.image import tar

pytestmark = pytest.mark.engine
MODEL_FILE = "resnet50_gpu_224_1.pt"
WORDS = ("image", "--model", "resnet50", "--registry", "localhost/torchcrate-test")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("resnet")


@pytest.fixture(scope="module")
def resnet(engine, folder):
    built = torchcrate_json(*WORDS, cwd=folder)
    yield built
    # Where this is its only tag it stays, or every run would load 5 GB again.
    if len(engine.get(built["image"])["RepoTags"]) > 1:
        remove(engine, built["image"])


def test_the_cat_gets_the_reference_scores_in_the_container(engine, resnet):
    assert resnet["image"].endswith("/resnet50:gpu-224-1")
    assert resnet["smoke"]["passed"] and resnet["smoke"]["runs"] >= 3 and resnet["smoke"]["libraries"] > 20
    best = resnet["smoke"]["prediction"]["predictions"][:3]
    assert {item["label"]: item["score"] for item in best} == pytest.approx(REFERENCE, abs=0.005)
    assert MODEL_FILE in shell(engine, resnet["image"], "ls /model").split()


def test_it_keeps_every_cuda_library_and_nothing_that_compiles(engine, resnet):
    held = set(
        shell(engine, resnet["image"], "cd /opt/torchcrate && find . -type f -printf '%P\\n'").splitlines()
    )
    for wheel in resnet["wheels"]:
        if wheel["name"].startswith("nvidia-"):
            with zipfile.ZipFile(cache.folder("wheels") / wheel["file"]) as opened:
                assert {name for name in opened.namelist() if ".so" in name} <= held
    assert not [path for path in held if path.endswith((".h", ".a"))]
    assert not {"triton", "torchvision", "sympy"} & {path.partition("/")[0] for path in held}
    assert shell(engine, resnet["image"], "command -v gcc cc g++ nvcc; id -u") == "10001\n"


def test_an_unchanged_rerun_imports_no_torch_and_starts_nothing(resnet, folder):
    command = [sys.executable, "-X", "importtime", "-m", "torchcrate.builder.cli", *WORDS]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    assert result.stdout == f"{resnet['image']}\n"
    assert not {"torch", "numpy"} & {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert [line for line in result.stderr.splitlines() if "..." in line and "Waiting for" not in line] == []
    assert ("NO GPU was exercised" in result.stderr) == (resnet["smoke"]["device"] == "cpu")


def test_another_model_reuses_every_runtime_layer(engine, resnet, folder, discard):
    variables = {"IMAGE_SIZE": 160, "BATCH_SIZE": 4, "MODEL": "ResNet18", "TAG": "test-reuse"}
    other = torchcrate_json("image", cwd=folder, env=variables)
    discard.append(other["image"])
    assert other["artifact"] == "out/resnet18_gpu_160_4/resnet18_gpu_160_4.pt"
    ours, theirs = (engine.get(built["image"])["RootFS"]["Layers"] for built in (resnet, other))
    assert ours[:-2] == theirs[:-2] and ours[-2] != theirs[-2]


def test_an_empty_cache_and_another_folder_give_the_same_image(resnet, tmp_path):
    empty = cache_with(tmp_path / "new cäche", "wheels")
    try:
        again = torchcrate_json(*WORDS, "--out-dir", tmp_path / "else where", env={"TORCHCRATE_CACHE": empty})
    finally:
        shutil.rmtree(empty)
    assert again["image_id"] == resnet["image_id"]


def test_require_gpu_fails_unless_one_was_exercised(resnet, folder):
    result = torchcrate(*WORDS, "--require-gpu", cwd=folder, status=None)
    assert result.returncode == (0 if resnet["smoke"]["device"] == "cuda" else 1)
    assert result.returncode == 0 or "REQUIRE_GPU is set" in result.stderr


@pytest.fixture
def smoke_after(engine, resnet, discard):
    def smoke_after(lines, files=()):
        discard.append(image := derive(engine, resnet["image"], lines, files))
        result = torchcrate("smoke", image, "--json", status=None)
        verdict = json.loads(result.stdout)["smoke"]
        assert result.returncode == (0 if verdict["passed"] else 1)
        return verdict

    return smoke_after


@pytest.mark.parametrize("factor", [1.0, 1.05])
def test_the_verdict_comes_from_outputs(smoke_after, resnet, folder, tmp_path, factor):
    import torch

    model = torch.jit.load(folder / resnet["artifact"])
    model.state_dict()["layer3.2.conv2.weight"].mul_(factor)
    model.save(tmp_path / "again.pt")
    assert cache.file_sha256(tmp_path / "again.pt") != cache.file_sha256(folder / resnet["artifact"])
    verdict = smoke_after(
        f"COPY again.pt /model/{MODEL_FILE}", [tar.from_disk("again.pt", tmp_path / "again.pt")]
    )
    assert verdict["passed"] == (factor == 1.0)
    assert verdict["passed"] or "differs" in verdict["reason"]


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (f"truncate --size 1000000 /model/{MODEL_FILE}", "damaged"),
        ("rm /opt/torchcrate/nvidia/*/lib/libcudart.so*", "libcudart"),
        # A run on the CPU never opens this one.
        ("rm /opt/torchcrate/nvidia/*/lib/libnvrtc-builtins.so*", "libnvrtc-builtins"),
    ],
)
def test_a_damaged_image_fails(smoke_after, damage, reason):
    verdict = smoke_after(f"RUN {damage}")
    assert not verdict["passed"]
    assert reason in verdict["reason"]


@pytest.mark.parametrize("words", [("--format", "export"), ("--format", "onnx", "--device", "cpu")], ids=str)
def test_the_other_formats_give_the_reference_scores(engine, resnet, folder, discard, words):
    built = torchcrate_json(*WORDS, *words, cwd=folder)
    discard.append(built["image"])
    best = built["smoke"]["prediction"]["predictions"][:3]
    assert {item["label"]: item["score"] for item in best} == pytest.approx(REFERENCE, abs=0.005)
    if "onnx" in words:
        assert "torch" not in {wheel["name"] for wheel in built["wheels"]}
        assert built["size"] < resnet["size"] / 10
