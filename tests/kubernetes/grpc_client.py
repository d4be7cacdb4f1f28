"""Runs in a pod: sends the cat to a Service over gRPC, and prints the answer."""

import json
import sys
from pathlib import Path

import grpc
from google.protobuf.message_factory import GetMessageClass

from torchcrate.serving.server.grpc.protocol import INFERENCE, POOL

address, model = sys.argv[1:]
cat = Path("/model", json.loads(Path("/model/model.json").read_text())["sample"]).read_bytes()
Request, Response = (
    GetMessageClass(POOL.FindMessageTypeByName(f"inference.ModelInfer{kind}"))
    for kind in ("Request", "Response")
)
picture = {"name": "image", "datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": [cat]}}
request = Request(model_name=model, inputs=[picture], outputs=[{"name": "answer"}])
with grpc.insecure_channel(address) as channel:
    infer = channel.unary_unary(f"/{INFERENCE}/ModelInfer", Request.SerializeToString, Response.FromString)
    [answer] = infer(request, timeout=60, wait_for_ready=True).raw_output_contents
# Its length comes first.
print(answer[4:].decode())
