"""Runs in .venv/clients: sends a picture through Triton's and KServe's clients, and prints what each got.

Arguments: the client library, the HTTP address, the gRPC address, the model's name and the picture's file.
One library per process, since both register the same protobuf names.
"""

import asyncio
import base64
import json
import sys
from pathlib import Path

import numpy as np

LIBRARY, HTTP, GRPC, MODEL, FILE = sys.argv[1:]
PICTURE = Path(FILE).read_bytes()
BASE64 = base64.b64encode(PICTURE).decode()


def triton():
    import grpc
    import tritonclient.grpc
    import tritonclient.http
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    told = {"answers": {}, "logits": {}, "tensor": {}, "classes": {}, "metadata": {}, "config": {}}
    for name, module, address in (("grpc", tritonclient.grpc, GRPC), ("http", tritonclient.http, HTTP)):
        client = module.InferenceServerClient(address)
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready(MODEL)
        image = module.InferInput("image", [1], "BYTES")
        image.set_data_from_numpy(np.array([PICTURE], dtype=object))
        result = client.infer(MODEL, [image])
        told["answers"][name] = json.loads(result.as_numpy("answer")[0])
        told["logits"][name] = result.as_numpy("logits").tolist()
        wanted = [module.InferRequestedOutput("logits", class_count=2)]
        classes = client.infer(MODEL, [image], outputs=wanted).as_numpy("logits")
        told["classes"][name] = [text.decode() for text in classes[0]]
        batch = module.InferInput("input", [5, 3, 32, 32], "FP32")
        batch.set_data_from_numpy(np.random.default_rng(0).random((5, 3, 32, 32), np.float32))
        told["tensor"][name] = client.infer(MODEL, [batch]).as_numpy("logits").tolist()
        as_json = {"as_json": True} if name == "grpc" else {}
        told["metadata"][name] = client.get_model_metadata(MODEL, **as_json)
        told["config"][name] = client.get_model_config(MODEL, **as_json)
    health = health_pb2_grpc.HealthStub(grpc.insecure_channel(GRPC))
    replies = [
        health.Check(health_pb2.HealthCheckRequest()),
        next(health.Watch(health_pb2.HealthCheckRequest())),
    ]
    told["health"] = [health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status) for reply in replies]
    return told


async def kserve():
    from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig

    def request(data):
        image = InferInput("image", [1], "BYTES", data if isinstance(data, list) else None)
        if not isinstance(data, list):
            image.set_data_from_numpy(data)
        return InferRequest(MODEL, [image])

    def answer(response):
        return json.loads(response.get_output_by_name("answer").as_numpy()[0])

    raw, url = np.array([PICTURE], dtype=object), f"http://{HTTP}"
    v1, v2 = (InferenceRESTClient(RESTConfig(protocol=protocol)) for protocol in ("v1", "v2"))
    async with InferenceGRPCClient(GRPC) as client:
        assert await client.is_server_live() and await client.is_server_ready()
        assert await client.is_model_ready(MODEL)
        answers = {
            "grpc raw": answer(await client.infer(request(raw))),
            "grpc typed": answer(await client.infer(request([PICTURE]))),
            "v2 binary": answer(await v2.infer(url, request(raw), MODEL)),
            "v2 base64": answer(await v2.infer(url, request([BASE64]), MODEL)),
            "v1": (await v1.infer(url, {"instances": [{"b64": BASE64}]}, MODEL))["predictions"][0],
        }
        values = np.random.default_rng(0).random(5 * 3 * 32 * 32, np.float32).tolist()
        typed = await client.infer(InferRequest(MODEL, [InferInput("input", [5, 3, 32, 32], "FP32", values)]))
    return {"answers": answers, "tensor": {"grpc typed": typed.outputs[0].as_numpy().tolist()}}


print(json.dumps(triton() if LIBRARY == "triton" else asyncio.run(kserve())))
