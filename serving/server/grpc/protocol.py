"""The messages of the .proto files, from their compiled descriptors.

Generated Python would need a protobuf as new as its compiler, and would clash with the same names in
`tritonclient` or `kserve`, which a hook may import. A descriptor pool of our own has neither fault.
"""

from importlib import resources
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory
from google.protobuf.message import DecodeError

from torchcrate.serving.errors import RequestError

INFERENCE = "inference.GRPCInferenceService"
HEALTH = "grpc.health.v1.Health"

POOL = descriptor_pool.DescriptorPool()
_compiled = resources.files(__package__).joinpath("protocol.binpb").read_bytes()
for _file in descriptor_pb2.FileDescriptorSet.FromString(_compiled).file:
    POOL.Add(_file)


class Method:
    def __init__(self, service: str, name: str) -> None:
        descriptor = POOL.FindServiceByName(service).methods_by_name[name]
        self.path = f"/{service}/{name}"
        self._request = message_factory.GetMessageClass(descriptor.input_type)
        self.response = message_factory.GetMessageClass(descriptor.output_type)

    def parse(self, data: bytes) -> Any:
        try:
            return self._request.FromString(data)
        except DecodeError:
            raise RequestError(400, f"The message is not a {self._request.__name__}.") from None

    def encode(self, content: dict[str, Any]) -> bytes:
        """Keys for which the message has no field are left out."""
        message = json_format.ParseDict(content, self.response(), ignore_unknown_fields=True)
        return bytes(message.SerializeToString())
