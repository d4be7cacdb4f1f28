"""Images of a few kilobytes, made without an engine, and reading them back with skopeo."""

import gzip
import io
import json
import random
import subprocess
import tarfile

from torchcrate.builder.export.types import Export
from torchcrate.builder.image import metadata
from torchcrate.builder.image.types import Base, Content, Image, Layer, SmokeResult, SystemPackage, Wheel
from torchcrate.builder.reference import Reference
from torchcrate.builder.registry import client, oci
from torchcrate.builder.registry.publish import publish
from torchcrate.builder.registry.signing import Signer
from torchcrate.builder.settings.push import PushSettings
from torchcrate.preprocessing.recipe import Recipe
from torchcrate.serving.folder import ModelFolder, ModelInfo, TensorSpec, Weights

RECIPE = Recipe((224, 224), (256, 256), "bilinear", (0.5, 0.5, 0.5), (0.25, 0.25, 0.25))
BASE = Base(
    "python:3.11-slim",
    f"sha256:{'b' * 64}",
    "pulled",
    f"sha256:{'c' * 64}",
    "3.11",
    "debian-12",
    (SystemPackage("libstdc++6", "1:12.2.0-14+deb12u1", "amd64"),),
)
WHEELS = (Wheel("Typing_Extensions", "4.1+local", "typing_extensions-4.1-py3-none-any.whl", "d" * 64),)


def layer(folder, name, seed, size=20_000):
    data = random.Random(seed).randbytes(size)
    path = folder / f"{oci.digest_of(data)[7:19]}.tar"
    with tarfile.open(path, "w") as tar:
        member = tarfile.TarInfo(f"{name}.bin")
        member.size = size
        tar.addfile(member, io.BytesIO(data))
    return Layer(name, path, oci.digest_of(path.read_bytes()), path.stat().st_size)


def export(folder, name, weights="first", licence="apache-2.0", recipe=RECIPE):
    spec = TensorSpec("input", "float32", (-1, 3, 224, 224))
    info = ModelInfo(
        name=name,
        file=f"{name}_gpu_224_1.pt",
        format="torchscript",
        method="script",
        device="gpu",
        precision="fp32",
        batch_size=1,
        task="classification",
        recipe=recipe,
        labels=("cat", "dog"),
        input=spec,
        outputs=(spec,),
        weights=Weights(f"hf:team/{weights}", oci.digest_of(weights.encode())[7:], licence),
        tolerances={"cpu": 1e-4},
        versions={"torch": "2.14.1"},
        requires=("torch",),
        sample="sample.png",
        expected="expected.npz",
    )
    (folder / info.file).write_text(weights)
    report = {"device": "cpu", "error": 2e-7, "tolerance": 1e-4, "prediction": {}, "cache": str(folder)}
    return Export(ModelFolder(folder, info), report)


def small_image(folder, name, weights="first", runtime="runtime", runtime_size=20_000, **model):
    """Two runtime layers, then the model's two."""
    reference = Reference.parse(name if ":" in name.rpartition("/")[2] else f"{name}:gpu-224-1")
    exported = export(folder, reference.repository.rpartition("/")[2], weights, **model)
    own = exported.folder.info.name + weights
    layers = (
        layer(folder, "base", "base"),
        layer(folder, "torch", runtime, runtime_size),
        layer(folder, "model", own),
        layer(folder, "companions", f"beside {own}"),
    )
    labels = {
        metadata.MODEL_LABEL: metadata.ModelFacts.of(exported.folder).to_label(),
        metadata.CUDA_LABEL: "13.0",
        metadata.DRIVER_LABEL: "580",
        metadata.GPUS_LABEL: "Turing to Blackwell",
    }
    rootfs = {"type": "layers", "diff_ids": [item.diff_id for item in layers]}
    config = oci.encode(
        {"architecture": "amd64", "os": "linux", "config": {"Labels": labels}, "rootfs": rootfs}
    )
    smoke = SmokeResult(True, "cpu", error=3e-7, tolerance=1e-4, runs=3, no_gpu_reason="the engine has none")
    size = sum(item.size for item in layers)
    return Image(
        reference, oci.digest_of(config), size, labels, exported, BASE, WHEELS, Content(config, layers), smoke
    )


def send(image, **settings):
    """What `push` does with an image once it is built."""
    chosen = PushSettings(**settings)
    with client.connect(image.reference, chosen, writing=True) as repository:
        return publish(image, repository, Signer.of(chosen.cosign_key))


def skopeo(*arguments):
    result = subprocess.run(["skopeo", "--insecure-policy", *map(str, arguments)], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout


def raw_manifest(name, *options):
    return skopeo("inspect", "--raw", "--tls-verify=false", *options, f"docker://{name}")


def tags_of(name):
    return set(json.loads(skopeo("list-tags", "--tls-verify=false", f"docker://{name}"))["Tags"])


def assert_reads_back(pushed, folder, *options):
    """Another client gets the same configuration and the same tars."""
    target = folder / "read-back"
    skopeo("copy", "--src-tls-verify=false", *options, f"docker://{pushed.reference}", f"dir:{target}")
    manifest = json.loads((target / "manifest.json").read_bytes())
    content = pushed.image.content
    assert (target / manifest["config"]["digest"][7:]).read_bytes() == content.config
    for stored, original in zip(manifest["layers"], content.layers, strict=True):
        compressed = (target / stored["digest"][7:]).read_bytes()
        assert len(compressed) == stored["size"]
        assert gzip.decompress(compressed) == original.path.read_bytes()
