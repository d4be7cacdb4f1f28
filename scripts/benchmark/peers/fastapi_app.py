"""FastAPI by hand: decoding in a bounded pool, and one thread for the model, which batches what waits."""
# mypy: disable-error-code="import-not-found,untyped-decorator"

import asyncio
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

import torch
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from .classifier import Classifier

app = FastAPI()
classifier = Classifier.from_environment()
decoders = ThreadPoolExecutor(int(os.environ["PEER_THREADS"]))
waiting: SimpleQueue[tuple[torch.Tensor, Future[dict[str, Any]]]] = SimpleQueue()


def run_model(largest: int) -> None:
    while True:
        jobs = [waiting.get()]
        while len(jobs) < largest and not waiting.empty():
            jobs.append(waiting.get())
        inputs, futures = zip(*jobs, strict=True)
        for future, answer in zip(futures, classifier.predict(inputs), strict=True):
            future.set_result(answer)


threading.Thread(target=run_model, args=[int(os.environ["PEER_BATCH"])], daemon=True).start()


@app.post("/predict")
async def predict(request: Request) -> Any:
    tensor = await asyncio.wrap_future(decoders.submit(classifier.prepare, await request.body()))
    answer: Future[dict[str, Any]] = Future()
    waiting.put((tensor, answer))
    return JSONResponse(await asyncio.wrap_future(answer))
