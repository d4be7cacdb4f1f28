"""The images that the cluster tests deploy. Run as a module, this builds them."""

import hashlib
import io
import json
import os
import subprocess
import tarfile
import tempfile
import zipfile
from pathlib import Path

import numpy as np

from tests.support import TORCHCRATE
from torchcrate.builder.image import metadata
from torchcrate.builder.settings.resolve import GROUPS, fields_of

# Not a factory, whose model would be exported again by every command.
_TINY = ["--model", "squeezenet1_1", "--weights", "none", "--image-size", "32", "--format", "onnx"]
TINY = [*_TINY, "--device", "cpu", "--name", "tiny", "--tag", "cluster-test"]
RESNET50 = ["--model", "resnet50", "--tag", "cluster-test"]
# Another recipe gives other scores, so an answer tells which version gave it.
NEXT_RESNET50 = [
    *RESNET50[:2],
    "--tag",
    "cluster-test-next",
    "--resize",
    "224",
    "--interpolation",
    "bilinear",
]
TAGS = ["tiny:cluster-test", "resnet50:cluster-test", "resnet50:cluster-test-next"]


def skopeo(*arguments):
    return subprocess.run(
        ["skopeo", "--insecure-policy", *arguments], check=True, stdout=subprocess.PIPE
    ).stdout


def tls_flag(reference, side=""):
    return f"--{side}tls-verify={str(not reference.startswith('127.0.0.1:')).lower()}"


def push_with_changed_weights(reference, model_file, folder):
    """Push the image again with one tensor scaled, as torchcrate itself never would. Return its reference."""

    def change(manifest, config):
        layer = _add(folder, _layer(f"model/{model_file.name}", _scale_largest_tensor(model_file)))
        config["rootfs"]["diff_ids"].append(layer["digest"])
        config.setdefault("history", []).append({"created_by": "changed weights"})
        manifest["layers"].append({"mediaType": "application/vnd.docker.image.rootfs.diff.tar", **layer})

    return _push_changed(reference, change, "changed-weights", folder)


def push_labelled_for_gpu(reference, folder):
    """Push a cpu image again with the labels of a gpu image, which is fifty times its size."""

    def change(_manifest, config):
        labels = config["config"]["Labels"]
        labels[metadata.MODEL_LABEL] = json.dumps(
            json.loads(labels[metadata.MODEL_LABEL]) | {"device": "gpu"}
        )
        labels |= {metadata.CUDA_LABEL: "13.0", metadata.DRIVER_LABEL: "580"}

    return _push_changed(reference, change, "labelled-for-gpu", folder)


def _add(folder, content):
    digest = hashlib.sha256(content).hexdigest()
    (folder / digest).write_bytes(content)
    return {"digest": f"sha256:{digest}", "size": len(content)}


def _push_changed(reference, change, tag, folder):
    manifest = json.loads(skopeo("inspect", tls_flag(reference), "--raw", f"docker://{reference}"))
    config = json.loads(skopeo("inspect", tls_flag(reference), "--raw", "--config", f"docker://{reference}"))
    change(manifest, config)
    manifest["config"] |= _add(folder, json.dumps(config).encode())
    (folder / "manifest.json").write_text(json.dumps(manifest))
    # skopeo reads only the blobs that the registry lacks.
    name = reference.partition("@")[0]
    copy = ["copy", "--quiet", tls_flag(reference, "dest-"), "--preserve-digests"]
    skopeo(*copy, "--digestfile", folder / "digest", f"dir:{folder}", f"docker://{name}:{tag}")
    return f"{name}@{(folder / 'digest').read_text()}"


def _scale_largest_tensor(model_file):
    changed = io.BytesIO()
    with zipfile.ZipFile(model_file) as source, zipfile.ZipFile(changed, "w") as target:
        largest = max(source.infolist(), key=lambda entry: entry.file_size)
        for entry in source.infolist():
            content = source.read(entry)
            if entry is largest:
                content = (np.frombuffer(content, np.float32) * np.float32(1.05)).tobytes()
            target.writestr(entry.filename, content)
    return changed.getvalue()


def _layer(path, content):
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as tar:
        member = tarfile.TarInfo(path)
        member.size = len(content)
        tar.addfile(member, io.BytesIO(content))
    return layer.getvalue()


if __name__ == "__main__":
    for key in (key.upper() for group in GROUPS for key in fields_of(group)):
        os.environ.pop(key, None)
        os.environ.pop(f"TORCHCRATE_{key}", None)
    with tempfile.TemporaryDirectory() as empty:
        for settings in (TINY, RESNET50, NEXT_RESNET50):
            subprocess.run([*TORCHCRATE, "image", *settings], cwd=Path(empty), check=True)
