"""Resolution and download with the real uv and pip, against an index of small wheels on loopback."""

import hashlib
import os
import threading
import time
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support import free_port
from torchcrate.builder import parallel
from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.image.wheels import cuda, resolution, unpack
from torchcrate.builder.image.wheels.indexes import Indexes, Interpreter
from torchcrate.builder.settings.image import ImageSettings

TORCH = resolution.installed_version("torch")


def make_wheel(folder, name, version, tag="py3-none-any", requires=(), files=None):
    folder.mkdir(parents=True, exist_ok=True)
    info = f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {requirement}\n" for requirement in requires)
    members = {
        **(files or {f"{name}.py": b""}),
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    members[f"{info}/RECORD"] = "".join(f"{path},,{len(data)}\n" for path, data in members.items())
    path = folder / f"{name}-{version}-{tag}.whl"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for member, data in members.items():
            wheel.writestr(member, data)
    return path


class Index:
    def __init__(self, root):
        self.root, self.cut_short = root, False
        index = self

        class Handler(SimpleHTTPRequestHandler):
            def copyfile(self, source, out):
                cut = index.cut_short and self.headers["User-Agent"].startswith("pip/")
                out.write(source.read(40 if cut else -1))

            def log_message(self, *_):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=root))
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, args=[0.02], daemon=True).start()

    def add(self, name, version, part="simple", **more):
        wheel = make_wheel(self.root / part / name, name, version, **more)
        links = (
            f'<a href="{file.name}#sha256={hashlib.sha256(file.read_bytes()).hexdigest()}">{file.name}</a>'
            for file in wheel.parent.glob("*.whl")
        )
        (wheel.parent / "index.html").write_text("".join(links))

    def needs(self, *packages, platform="linux/amd64", variant=None, torch_index=None):
        indexes = Indexes(f"{self.url}/simple", torch_index or self.url, variant)
        return resolution.Needs(packages, Interpreter(platform, "3.12"), indexes)

    def stop(self):
        self.server.shutdown()
        self.server.server_close()


@pytest.fixture
def index(tmp_path, private_cache, monkeypatch):
    monkeypatch.setenv("UV_NO_CACHE", "1")
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    monkeypatch.setenv("PIP_RESUME_RETRIES", "0")
    served = Index(tmp_path / "index")
    yield served
    served.stop()


@pytest.mark.slow
def test_wheels_are_for_the_images_platform_and_stay_until_refreshed(index):
    for machine in ("x86_64", "aarch64"):
        needs = ["armonly; platform_machine == 'aarch64'", "triton"]
        index.add("native", "1", tag=f"cp312-cp312-manylinux_2_28_{machine}", requires=needs)
    index.add("armonly", "1")
    needs = index.needs("native", platform="linux/arm64")
    first = resolution.resolve(needs)
    assert [w.file for w in first] == [
        "armonly-1-py3-none-any.whl",
        "native-1-cp312-cp312-manylinux_2_28_aarch64.whl",
    ]
    index.add("armonly", "2")
    assert resolution.resolve(needs) == first
    assert resolution.resolve(needs, refresh=True)[0].version == "2"


@pytest.mark.slow
def test_a_variant_comes_from_the_torch_index(index):
    index.add("torch", TORCH)
    index.add("torch", f"{TORCH}+cpu", part="cpu")
    [variant] = resolution.resolve(index.needs("torch", variant="cpu"))
    [default] = resolution.resolve(index.needs("torch"))
    assert (variant.version, default.version) == (f"{TORCH}+cpu", TORCH)
    assert resolution.path_of(variant).parent != resolution.path_of(default).parent


@pytest.mark.slow
def test_an_unreachable_torch_index_names_the_alternatives(index):
    index.add("torch", TORCH)
    with pytest.raises(StepError, match=r"(?s)out of reach.*TORCH_INDEX.*FORMAT=onnx.*TORCHCRATE_DEVICE=cpu"):
        resolution.resolve(index.needs("torch", variant="cpu", torch_index=f"http://127.0.0.1:{free_port()}"))


@pytest.mark.slow
def test_a_cut_download_or_damaged_wheel_is_never_used(index):
    index.add("small", "1")
    needs = index.needs("small")
    index.cut_short = True
    with pytest.raises(StepError, match="download"):
        resolution.resolve(needs)
    index.cut_short = False
    [wheel] = resolution.resolve(needs)
    os.truncate(resolution.path_of(wheel), 10)
    resolution.fetch([wheel], needs)
    assert hashlib.sha256(resolution.path_of(wheel).read_bytes()).hexdigest() == wheel.sha256

    resolution.path_of(wheel).unlink()
    index.add("small", "1", files={"small.py": b"changed"})
    with pytest.raises(StepError, match="was expected"):
        resolution.fetch([wheel], needs)


@pytest.mark.slow
def test_threads_that_wait_for_one_download_do_not_blame_another_run(index, monkeypatch, caplog):
    index.add("small", "1")
    [wheel] = resolution.resolve(needs := index.needs("small"))
    resolution.path_of(wheel).unlink()
    offers = resolution.offers
    monkeypatch.setattr(resolution, "offers", lambda *a, **k: time.sleep(2.5) or offers(*a, **k))
    with caplog.at_level("INFO", "torchcrate"):
        parallel.in_parallel([partial(resolution.fetch, [wheel], needs)] * 2)
    assert caplog.messages.count("Downloading 1 wheels...") == 1 and "another" not in caplog.text


def test_unpacking_keeps_libraries_and_drops_what_only_compiles(tmp_path):
    library = bytes(9 << 20) + os.urandom(2 << 20)
    kept = {"nvidia/cu13/lib/libx.so.13": library, "torch/bin/torch_shm_manager": b"m", "empty.py": b""}
    dropped = ["nvidia/cu13/include/x", "nvidia/cu13/lib/libx.a", "torch/include/a.h", "torch/bin/protoc"]
    files = {
        **kept,
        **dict.fromkeys(dropped, b"-"),
        "w-1.data/purelib/b.py": b"b",
        "w-1.data/scripts/s": b"s",
    }
    found = {
        f.path: b"".join(f.chunks()) for f in unpack.wheel_files(make_wheel(tmp_path, "w", "1", files=files))
    }
    assert {path: data for path, data in found.items() if "dist-info" not in path} == {**kept, "b.py": b"b"}
    listed = {line.split(",")[0] for line in found["w-1.dist-info/RECORD"].decode().split()}
    assert listed == set(found) - {"w-1.dist-info/RECORD"}


@pytest.mark.parametrize(
    ("torch", "settings", "variant", "driver"),
    [
        ("2.14.1", {}, None, 580),
        ("2.14.1+cu126", {"cuda": "13.0"}, None, 580),
        ("2.14.1+cu126", {}, "cu126", 525),
        ("2.9.1+cu130", {}, "cu130", 580),
        ("2.14.1+cu130", {}, None, 580),
        ("2.14.1+cpu", {}, None, 580),
        ("2.14.1", {"cuda": "12.6"}, "cu126", 525),
        ("2.9.1", {"cuda": "cu130"}, "cu130", 580),
        ("2.9.1", {"platform": "arm64"}, "cu128", 525),
        ("2.99.0", {}, None, None),
    ],
)
def test_the_cuda_table(monkeypatch, torch, settings, variant, driver):
    monkeypatch.setattr(cuda.metadata, "version", lambda _: torch)
    chosen = ImageSettings(**settings)
    build = cuda.torch_build("gpu", chosen.cuda, chosen.platform)
    assert (build.variant, build.minimum_driver) == (variant, driver)


def test_an_impossible_pair_is_refused_with_those_that_work(monkeypatch):
    monkeypatch.setattr(cuda.metadata, "version", lambda _: "2.14.1")
    with pytest.raises(InputError, match=r"(?s)no build for CUDA 12.8.*12.6, 13.0, 13.2.*torch 2.9"):
        cuda.torch_build("gpu", "12.8", "linux/amd64")


def test_a_flipped_bit_in_a_wheel_is_noticed(tmp_path):
    wheel = make_wheel(tmp_path, "w", "1", files={"lib.so": os.urandom(10_000)})
    data = bytearray(wheel.read_bytes())
    data[5000] ^= 1
    wheel.write_bytes(data)
    with pytest.raises(StepError, match=r"damaged at lib\.so"):
        [list(file.chunks()) for file in unpack.wheel_files(wheel)]
