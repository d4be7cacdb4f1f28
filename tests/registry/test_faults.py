import email.utils
import pickle
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace

import pytest

from tests.registry.images import assert_reads_back, send, small_image
from tests.registry.proxy import DROP, Answer, Server, refusal
from tests.support import REPOSITORY, free_port
from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.registry import failures
from torchcrate.builder.registry.failures import TransientError

pytestmark = pytest.mark.usefixtures("home")

STAGES = {
    "greeting": lambda request: request.path == "/v2/",
    "manifest check": lambda request: request.method == "GET" and "/manifests/" in request.path,
    "blob check": lambda request: request.method == "HEAD" and "/blobs/" in request.path,
    "start": lambda request: request.method == "POST",
    "layer": lambda request: request.uploads_layer,
    "manifest": lambda request: request.writes_manifest,
    "referrers": lambda request: "/referrers/" in request.path,
}


class Pauses(list):
    """In place of the event that retries wait on."""

    def is_set(self):
        return False

    wait = list.append


@pytest.mark.parametrize(
    "answer", [Answer(429), Answer(500), Answer(503), DROP], ids=["429", "500", "503", "drop"]
)
def test_every_stage_is_retried(answer, proxy, image, tmp_path):
    faults = {stage: proxy.inject(applies, answer, times=2) for stage, applies in STAGES.items()}
    pushed = send(image)

    assert [stage for stage, fault in faults.items() if fault.left] == []
    assert_reads_back(pushed, tmp_path)


def test_a_lost_reply_does_not_send_anything_twice(proxy, image, tmp_path):
    proxy.inject(lambda request: request.method == "PUT", proxy.lose_reply)
    pushed = send(image)

    puts = [
        (request.path.partition("/uploads/")[0], *request.query.get("digest", []))
        for request in proxy.writes
        if request.method == "PUT"
    ]
    assert len(puts) == len(set(puts))
    assert len(proxy.layer_uploads) == pushed.transfer.uploaded == 4
    assert_reads_back(pushed, tmp_path)


@pytest.mark.parametrize("damage", ["session", "bytes"])
def test_a_spoiled_upload_starts_again(damage, proxy, image, tmp_path):
    def spoil(request):
        if damage == "session":
            return refusal(404, "BLOB_UPLOAD_UNKNOWN")
        return proxy.forward(replace(request, body=request.body[::-1]))

    proxy.inject(STAGES["layer"], spoil, times=1)
    assert_reads_back(send(image), tmp_path)
    assert len(proxy.layer_uploads) == 5


def test_retries_end_and_leave_no_tag(proxy, image):
    proxy.inject(STAGES["layer"], Answer(502, b"<html><h1>Bad Gateway</h1></html>"))
    with pytest.raises(StepError, match=r"(?s)answered 502 Bad Gateway\..*run the command again"):
        send(image, registry_retries=3, parallel_uploads=1)

    bodies = [request.body for request in proxy.layer_uploads]
    assert bodies.count(bodies[0]) == 4
    assert not any(request.writes_manifest for request in proxy.requests)


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_a_stalled_upload(proxy, image, tmp_path):
    def stall(request):
        stalled.set()
        released.wait()
        return DROP

    stalled, released = threading.Event(), threading.Event()
    proxy.inject(STAGES["layer"], stall, times=1)
    (saved := tmp_path / "image.pickle").write_bytes(pickle.dumps(image))
    script = (
        "import pickle, signal, sys; from tests.registry.images import send; "
        "signal.signal(signal.SIGINT, signal.default_int_handler); send(pickle.load(open(sys.argv[1], 'rb')))"
    )
    pushing = subprocess.Popen(
        [sys.executable, "-c", script, saved], cwd=REPOSITORY, stderr=subprocess.DEVNULL
    )
    try:
        assert stalled.wait(120)
        pushing.send_signal(signal.SIGINT)
        assert pushing.wait(120) == -signal.SIGINT
    finally:
        pushing.kill()
        released.set()

    assert not any(request.writes_manifest for request in proxy.requests)
    assert_reads_back(send(image), tmp_path)


def test_pauses_double_and_respect_retry_after():
    def fail():
        error = TransientError("Busy.")
        error.retry_after = next(waits)
        raise error

    waits, pauses = iter([0, 0, 0, 7, 9999]), Pauses()
    with pytest.raises(TransientError):
        failures.retrying(fail, 10, pauses)

    assert len(pauses) == 4, "a wait of hours is reported, not sat out"
    assert all(
        1 <= pause / (failures.FIRST_PAUSE_SECONDS * 2**n) <= 1.25 for n, pause in enumerate(pauses[:3])
    )
    assert pauses[3] == 7


@pytest.mark.parametrize("as_date", [False, True])
def test_a_long_rate_limit_is_reported(as_date, proxy, image):
    wait = email.utils.formatdate(time.time() + 7200, usegmt=True) if as_date else "7200"
    proxy.inject(STAGES["greeting"], refusal(429, "TOOMANYREQUESTS", **{"Retry-After": wait}))
    with pytest.raises(TransientError, match="rate limit") as caught:
        send(image)
    assert 7000 < caught.value.retry_after <= 7200
    assert len(proxy.requests) == 1


@pytest.mark.parametrize(
    ("stage", "answer", "words"),
    [
        ("start", refusal(404, "NAME_UNKNOWN", "repository name not known"), "create the repository first"),
        ("start", refusal(401, "UNAUTHORIZED", "project team not found"), "create the repository first"),
        ("start", refusal(403, "DENIED"), "not logged in.*docker login"),
        ("start", refusal(405, "UNSUPPORTED"), "read-only"),
        ("start", Answer(202), "without a usable Location"),
        (
            "layer",
            Answer(413, b"<h1>Request Entity Too Large</h1>"),
            r"layer \w+ \(\d+ kB\).*too large.*UPLOAD_CHUNK_MB",
        ),
        ("layer", Answer(411), "no request of unknown length.*UPLOAD_CHUNK_MB"),
        ("layer", refusal(403, "DENIED", "quota exceeded"), "no room.*quota"),
        ("start", Answer(202, headers={"Location": "http://127.0.0.1:99999/"}), "without a usable Location"),
        ("greeting", Answer(404), "not an image registry"),
        (
            "manifest check",
            Answer(200, b"<html>Sign in to the network</html>"),
            "manifest that cannot be used",
        ),
    ],
)
def test_a_refusal_names_its_cause_and_remedy(stage, answer, words, proxy, image):
    proxy.inject(STAGES[stage], answer)
    with pytest.raises(StepError, match=f"(?s){words}"):
        send(image)


def test_chunks_pass_a_proxy_that_limits_requests(proxy, team, tmp_path):
    proxy.inject(lambda request: len(request.body) > 1_000_000, Answer(413))
    image = small_image(tmp_path, f"{proxy.host}/{team}/net", runtime_size=2_500_000)

    assert_reads_back(send(image, upload_chunk_mb=1), tmp_path)
    assert sum(request.method == "PATCH" for request in proxy.requests) == 3


def test_a_circle_of_redirects_ends(tmp_path):
    with Server().running() as server:
        server.answer = lambda request: Answer(307, headers={"Location": request.path})
        with pytest.raises(StepError, match="redirects in a circle"):
            send(small_image(tmp_path, f"{server.host}/net"))


def test_a_registry_that_is_down_is_named(tmp_path):
    host = f"127.0.0.1:{free_port()}"
    with pytest.raises(StepError, match=f"Cannot reach {host}"):
        send(small_image(tmp_path, f"{host}/net"))


@pytest.mark.parametrize("host", ["999.0.0.1:5000", "xn--a.test"])
def test_a_host_that_is_no_address_is_bad_input(host, tmp_path):
    with pytest.raises(InputError, match="not an address"):
        send(small_image(tmp_path, f"{host}/net"))
