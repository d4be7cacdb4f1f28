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

# Parsed, a field of two bytes can take a hundred, so the number of fields is checked first.
_MAX_FIELDS = 10_000
_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}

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
            _count_fields(memoryview(data), self._request.DESCRIPTOR, 0)
            return self._request.FromString(data)
        except (DecodeError, IndexError):
            raise RequestError(400, f"The message is not a {self._request.__name__}.") from None

    def encode(self, content: dict[str, Any]) -> bytes:
        """Keys for which the message has no field are left out."""
        message = json_format.ParseDict(content, self.response(), ignore_unknown_fields=True)
        return bytes(message.SerializeToString())


def _count_fields(data: memoryview, descriptor: Any, count: int) -> int:
    """Adds those of one message to `count`, without copying any."""
    while data:
        tag, data = _varint(data)
        field, kind = descriptor.fields_by_number.get(tag >> 3), tag & 7
        if kind == _VARINT:
            data = _varint(data)[1]
        elif kind in _FIXED_SIZES:
            data = data[_FIXED_SIZES[kind] :]
        elif kind == _DELIMITED:
            size, data = _varint(data)
            content, data = data[:size], data[size:]
            if field and field.message_type:
                count = _count_fields(content, field.message_type, count)
            elif field and field.type == field.TYPE_INT64:  # packed, with as little as one byte for each
                count += len(content)
        else:
            raise DecodeError
        if (count := count + 1) > _MAX_FIELDS:
            raise RequestError(413, f"The message has over {_MAX_FIELDS} fields. Use `raw_input_contents`.")
    return count


def _varint(data: memoryview) -> tuple[int, memoryview]:
    value = 0
    for index in range(10):
        value |= (data[index] & 0x7F) << 7 * index
        if data[index] < 0x80:
            return value, data[index + 1 :]
    raise DecodeError
