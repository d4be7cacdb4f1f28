"""Calls a server over gRPC: with any bytes from this process, or with outside clients from theirs."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import grpc
from google.protobuf import message_factory

from tests.serving.folders import NAME
from tests.serving.process import PATIENCE
from torchcrate.serving.server.grpc.protocol import INFERENCE, POOL

CLIENTS_PYTHON = Path(sys.prefix, "clients", "bin", "python")


def clients_python():
    assert CLIENTS_PYTHON.exists(), f"{CLIENTS_PYTHON} is missing. Run scripts/setup/test_tools.sh."
    return CLIENTS_PYTHON


def outside_client(library, *arguments):
    command = [clients_python(), "-I", Path(__file__).with_name("outside_clients.py"), library, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def address_of(server):
    return f"127.0.0.1:{server.wait_for('listening for gRPC')['port']}"


def pictures(*files, **fields):
    image = {
        "name": "image",
        "datatype": "BYTES",
        "shape": [len(files)],
        "contents": {"bytes_contents": files},
    }
    return {"model_name": NAME, "inputs": [image], **fields}


def answers(response):
    """The BYTES output `answer`, whose elements each follow their length."""
    data = response.raw_output_contents[[output.name for output in response.outputs].index("answer")]
    found = []
    while data:
        end = 4 + int.from_bytes(data[:4], "little")
        found.append(json.loads(data[4:end]))
        data = data[end:]
    return found


class Client:
    def __init__(self, channel):
        self.channel = channel

    def stub(self, name="ModelInfer", service=INFERENCE, kind="unary_unary"):
        """It takes a message's fields as a dict, or bytes."""
        method = POOL.FindServiceByName(service).methods_by_name[name]
        request, response = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
        return getattr(self.channel, kind)(
            f"/{service}/{name}",
            lambda given: given if isinstance(given, bytes) else request(**given).SerializeToString(),
            response.FromString,
        )

    def call(self, fields, name="ModelInfer", service=INFERENCE, **options):
        return self.stub(name, service)(fields, timeout=PATIENCE, **options)

    def failure(self, *arguments, **options):
        try:
            self.call(*arguments, **options)
        except grpc.RpcError as error:
            return f"{error.code().name}: {error.details()}"
        raise AssertionError("The call succeeded.")


@contextmanager
def connected(server):
    options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(address_of(server), options) as channel:
        yield Client(channel)
