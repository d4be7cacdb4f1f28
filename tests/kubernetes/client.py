"""Runs in a pod: posts the cat to a Service until stdin closes, then prints each outcome as JSON.

One thread opens a connection for each request, and one keeps its connection. Neither retries.
"""

import json
import sys
import threading
import time
from http.client import HTTPConnection
from pathlib import Path

address, token = sys.argv[1:]
cat = Path("/model", json.loads(Path("/model/model.json").read_text())["sample"]).read_bytes()
outcomes, stop, started = [], threading.Event(), threading.Barrier(3)


def ask(connection):
    try:
        connection.request("POST", "/predict", cat, {"Authorization": f"Bearer {token}"} if token else {})
        response = connection.getresponse()
        return {"status": response.status, **json.loads(response.read())}
    except Exception as error:
        connection.close()
        return {"status": repr(error)}


def ask_steadily(keep_alive):
    connection = HTTPConnection(address, timeout=60)
    outcomes.append(ask(connection))
    started.wait()
    took = 0.0
    # A quick model is kept busy, and a slow one leaves the CPU some time to start other pods.
    while not stop.wait(min(took, 0.2)):
        if not keep_alive:
            connection.close()
        began = time.monotonic()
        outcomes.append(ask(connection))
        took = time.monotonic() - began


threads = [threading.Thread(target=ask_steadily, args=[keep_alive]) for keep_alive in (False, True)]
for thread in threads:
    thread.start()
started.wait()
print("started", flush=True)
sys.stdin.read()
stop.set()
for thread in threads:
    thread.join()
print(json.dumps(outcomes))
