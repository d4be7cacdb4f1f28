"""How each server is started: on loopback, with telemetry, metrics and access logs off where it has them."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from torchcrate.serving import cpus
from torchcrate.serving.folder import ModelFolder

from . import venvs
from .processes import REPOSITORY, TORCHCRATE, Command, free_port

_APPS = f"{__package__}.peers"
_BATCH_WAIT_MS = 10
OURS = "torchcrate"
SIMD_RESIZE = "simd-resize"


@dataclass(frozen=True)
class Setup:
    """The cores are shared out among the `copies` of the model: a peer's processes, or our instances.

    `workers`, `simd` and `one_thread` are torchcrate's alone.
    """

    copies: int = 1
    batch: int = 1
    workers: int = 1
    simd: bool = False
    one_thread: bool = False

    @property
    def threads(self) -> int:
        return max(1, cpus.available() // self.copies)

    def __str__(self) -> str:
        copies = f"{self.copies} copies" if self.copies > 1 else "1 copy"
        return f"{copies}, batch {self.batch}" + f", {self.workers} workers" * (self.workers > 1)


@dataclass(frozen=True)
class Launch:
    """`form_field` is set for a server that takes its picture in a form."""

    command: Command
    route: str = "/predict"
    env: dict[str, str] = field(default_factory=dict)
    form_field: str | None = None


@dataclass(frozen=True)
class Peer:
    packages: tuple[str, ...]
    launch: Callable[[Path, Setup, int, Path], Launch]  # from its Python, setup, port and working folder
    needs: str | None = None
    waits_for_batches: bool = True

    @property
    def missing(self) -> str | None:
        return self.needs if self.needs and not shutil.which(self.needs) else None


def _fastapi(python: Path, setup: Setup, port: int, folder: Path) -> Launch:
    options = [f"--port={port}", f"--workers={setup.copies}", "--no-access-log", "--timeout-keep-alive=75"]
    # uvicorn would take a worker that is busy importing torch, or paused, for dead.
    options.append("--timeout-worker-healthcheck=3600")
    return Launch([python, "-m", "uvicorn", f"{_APPS}.fastapi_app:app", "--host=127.0.0.1", *options])


def _litserve(python: Path, setup: Setup, port: int, folder: Path) -> Launch:
    return Launch([python, "-m", f"{_APPS}.litserve_app"])


def _bentoml(python: Path, setup: Setup, port: int, folder: Path) -> Launch:
    command: Command = [python, "-m", "bentoml", "serve", f"{_APPS}.bentoml_app:Service", "--host=127.0.0.1"]
    env = {"BENTOML_DO_NOT_TRACK": "True", "BENTOML_HOME": str(folder / "home")}
    return Launch([*command, f"--port={port}"], env=env, form_field="pictures")


def _torchserve(python: Path, setup: Setup, port: int, folder: Path) -> Launch:
    """The model is a folder rather than a .mar, which spares it the unzipping."""
    model = {"modelName": "model", "modelVersion": "1.0", "handler": "handler.py"}
    manifest = folder / "store" / "model" / "MAR-INF" / "MANIFEST.json"
    manifest.parent.mkdir(parents=True)
    manifest.write_text(json.dumps({"runtime": "python", "model": model}))
    (manifest.parent.parent / "handler.py").write_text(f"from {_APPS}.torchserve_handler import handle\n")
    workers = {"minWorkers": setup.copies, "maxWorkers": setup.copies, "responseTimeout": 300}
    batching = {"batchSize": setup.batch, "maxBatchDelay": _BATCH_WAIT_MS if setup.batch > 1 else 0}
    properties = {
        "inference_address": f"http://127.0.0.1:{port}",
        **{f"{api}_address": f"http://127.0.0.1:{free_port()}" for api in ("management", "metrics")},
        **{f"grpc_{api}_address": "127.0.0.1" for api in ("inference", "management")},
        **{f"grpc_{api}_port": free_port() for api in ("inference", "management")},
        "enable_metrics_api": "false",
        "disable_system_metrics": "true",
        "number_of_gpu": 0,
        "max_request_size": 64 << 20,
        "models": json.dumps({"model": {"1.0": {"marName": "model", **workers, **batching}}}),
    }
    (folder / "config.properties").write_text("".join(f"{k}={v}\n" for k, v in properties.items()))
    (folder / "log4j2.xml").write_text(
        '<Configuration><Appenders><Console name="out"/></Appenders>'
        '<Loggers><Root level="warn"><AppenderRef ref="out"/></Root></Loggers></Configuration>'
    )
    command: Command = [
        *(python.with_name("torchserve"), "--start", "--foreground", "--ncs", "--disable-token-auth"),
        *(
            "--ts-config=config.properties",
            "--log-config=log4j2.xml",
            "--model-store=store",
            "--models=model",
        ),
    ]
    return Launch(command, "/predictions/model")


PEERS = {
    "FastAPI": Peer(("fastapi", "uvicorn[standard]"), _fastapi, waits_for_batches=False),
    "LitServe": Peer(("litserve",), _litserve),
    "BentoML": Peer(("bentoml",), _bentoml),
    "TorchServe": Peer(("torchserve",), _torchserve, needs="java"),
}


def launch(who: str, setup: Setup, model: ModelFolder, port: int, folder: Path) -> Launch:
    """A peer runs `model` on the runtime that it was exported for."""
    if who == OURS:
        ours = {
            "TORCHCRATE_DEVICE": "cpu",
            "TORCHCRATE_INSTANCES": str(setup.copies),
            "TORCHCRATE_WORKERS": str(setup.workers),
            "TORCHCRATE_SPEED_UPS": f"default,{SIMD_RESIZE}" if setup.simd else "default",
            "TORCHCRATE_THREADS": "1" if setup.one_thread else "",
        }
        return Launch([*TORCHCRATE, "serve", model.path, f"--port={port}"], env=ours)
    made = PEERS[who].launch(venvs.python_with(PEERS[who].packages), setup, port, folder)
    env = {
        "PYTHONPATH": str(REPOSITORY),
        "TMPDIR": str(folder),
        "TEMP": str(folder),
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": str(setup.threads),
        "PEER_FOLDER": str(model.path),
        "PEER_PORT": str(port),
        "PEER_WORKERS": str(setup.copies),
        "PEER_THREADS": str(setup.threads),
        "PEER_BATCH": str(setup.batch),
        "PEER_WAIT_MS": str(_BATCH_WAIT_MS),
    }
    return Launch(made.command, made.route, env | made.env, made.form_field)
