"""The image's `serve` command. `torchcrate serve` runs the same code."""

import argparse
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from torchcrate.serving import cpus, logs
from torchcrate.serving.errors import ServingError, last_line
from torchcrate.serving.folder import ModelFolder
from torchcrate.serving.runtimes import nvidia_driver
from torchcrate.serving.server import memory
from torchcrate.serving.server.config import Config
from torchcrate.serving.server.listener import listen

if TYPE_CHECKING:
    from torchcrate.serving.server.lifecycle import Transport
    from torchcrate.serving.server.service import Service

_TERMINATION_LOG = "/dev/termination-log"
_LIGHT_MODEL_BYTES = 1_000_000


def main() -> NoReturn:
    parser = argparse.ArgumentParser(
        "serve", description="Serve a model folder.", epilog=f"Settings: {', '.join(Config.variables())}."
    )
    parser.add_argument("folder", nargs="?", type=Path, default=Path("/model"))
    path = parser.parse_args().folder
    _exit_on_signals()
    logs.configure()
    try:
        config = Config.read(os.environ)
        listener = listen(config.host, config.port)
        folder = ModelFolder.open(path)
    except ServingError as error:
        _fail(error)
    serve(folder, config, listener)


def serve(
    folder: ModelFolder,
    config: Config,
    listener: socket.socket,
    on_ready: Callable[[str], None] = lambda device: None,
) -> NoReturn:
    """Take over the process, and end it: with status 0 after a signal, or 1 if the model cannot start."""
    _exit_on_signals()
    logs.configure(config.log_level, config.log_format)
    _allow_more_files()
    host, port = listener.getsockname()[:2]
    logs.event("listening", host=host, port=port, token=config.token is not None)
    threads = config.threads or cpus.available()
    spare_cpus = threads if sys.platform == "linux" else 1  # workers need Linux
    config = replace(config, workers=memory.worker_count(config, spare_cpus, _wants_gpu(folder, config)))
    light = folder.model_file.is_file() and folder.model_file.stat().st_size < _LIGHT_MODEL_BYTES
    cpus.limit_libraries(config.threads_per_instance(threads), light)

    async def run() -> NoReturn:
        try:
            service, transports = _parts(folder, config, threads, listener)
            await Server(folder, service, on_ready).run(transports)
        except Exception as error:
            _fail(error)
        logs.event("stopped")
        _exit(0)

    import uvloop

    from torchcrate.serving.server.lifecycle import Server

    uvloop.run(run())


def _wants_gpu(folder: ModelFolder, config: Config) -> bool:
    """As far as can be told before the runtime is imported."""
    if (wanted := config.device or folder.info.device) == "auto":
        return folder.info.device == "gpu" and not nvidia_driver.absence()
    return wanted == "gpu"


def _parts(
    folder: ModelFolder, config: Config, threads: int, listener: socket.socket
) -> tuple["Service", list["Transport"]]:
    if config.workers and config.workers > 1:
        from torchcrate.serving.server.workers.pool import WorkerPool

        pool = WorkerPool(folder, config, threads, config.workers, listener)
        return pool.service, [pool]
    from torchcrate.serving.server.service import Service
    from torchcrate.serving.server.transports import transports_of

    service = Service(folder.info, config, threads, folder.path)
    return service, transports_of(service, listener)


def _exit_on_signals() -> None:
    """Until the server has its own handlers. Process 1 of a container would ignore SIGTERM."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os._exit(0))


def _allow_more_files() -> None:
    """Each connection is an open file, and the usual soft limit is only 1024."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(OSError, ValueError):  # macOS reports no hard limit, yet has one
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _fail(error: Exception) -> NoReturn:
    expected = isinstance(error, ServingError)
    reason = str(error) if expected else last_line(error)
    logs.event("failed", logging.ERROR, None if expected else error, reason=reason)
    # Kubernetes shows this file in the pod's status. Elsewhere it does not exist, and is not made.
    with suppress(OSError), os.fdopen(os.open(_TERMINATION_LOG, os.O_WRONLY | os.O_TRUNC), "wb") as file:
        file.write(reason.encode(errors="replace"))
    _exit(1)


def _exit(status: int) -> NoReturn:
    """Skip the interpreter's clean-up, which aborts while the model's thread is inside torch."""
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(status)


if __name__ == "__main__":
    main()
