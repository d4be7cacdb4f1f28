"""The load generator, against a server that misbehaves on request. `test_commands` has the real one."""

import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from click.testing import CliRunner

from tests.support import free_port
from torchcrate.builder.cli.measure import bench_command, tune_command
from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.measure import load


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            made.seen.append((self.path, self.headers["Authorization"]))
            if status := next(made.statuses):
                self.wfile.write(b"HTTP/1.1 %d X\r\nContent-Length: 2\r\n\r\n{}" % status)
            else:
                self.close_connection = True

    made = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    made.seen, made.statuses, made.url = [], itertools.repeat(200), f"http://127.0.0.1:{made.server_port}"
    threading.Thread(target=made.serve_forever, args=[0.01], daemon=True).start()
    with made:
        yield made
        made.shutdown()


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("localhost:8080", "http://localhost:8080/predict"),
        ("https://example.com/", "https://example.com/predict"),
        ("http://[::1]:80/predictions/é b?top_k=1", "http://[::1]:80/predictions/%C3%A9%20b?top_k=1"),
    ],
)
def test_addresses(typed, url):
    assert load.Endpoint.parse(typed).url == url


@pytest.mark.parametrize(
    "typed", ["ftp://a", "http://", "a:port", "a:99999", "a b", "http://[", "http://u:secret@a"]
)
def test_what_is_no_address_is_refused(typed):
    with pytest.raises(InputError) as refusal:
        load.Endpoint.parse(typed)
    assert "secret" not in str(refusal.value)


def test_failures_are_counted_by_cause_and_not_as_answers(server):
    server.statuses = iter([200, 429, 429, None])
    found = load.run(load.Endpoint.parse(server.url), b"x", clients=4, seconds=0)
    assert found.answered == 1
    assert found.failures["status 429"] == 2
    assert found.answered + sum(found.failures.values()) == len(server.seen)
    assert found.requests_per_second == pytest.approx(1 / found.seconds)


def test_a_wrong_answer_is_a_failure(server):
    found = load.run(load.Endpoint.parse(server.url), b"x", 1, 0, lambda answer: answer != b"{}")
    assert (found.answered, found.latency_ms, found.failures) == (0, {}, {"wrong answer": 1})


def test_a_refusal_or_a_closed_port_is_named_before_any_load(server):
    server.statuses = iter([401])
    with pytest.raises(StepError, match=r"(?s)answers 401.*TORCHCRATE_TOKEN"):
        load.require_answer(load.Endpoint.parse(server.url), b"x")
    with pytest.raises(StepError, match="does not answer"):
        load.require_answer(load.Endpoint.parse(f"127.0.0.1:{free_port()}"), b"x")


def test_options_are_make_arguments_too_and_the_token_is_sent(server):
    arguments = {"URL": server.url, "CLIENTS": "3", "DURATION": "0.02"}
    env = {**arguments, "TORCHCRATE_MAKE_ARGUMENTS": " ".join(arguments), "TORCHCRATE_TOKEN": "abc"}
    found = json.loads(CliRunner().invoke(bench_command, ["--json"], env=env, catch_exceptions=False).stdout)
    assert found["clients"] == 3
    assert list(found["latency_ms"]) == ["p50", "p90", "p95", "p99", "max"]
    assert set(server.seen) == {("/predict", "Bearer abc")}


def test_a_url_that_the_shell_happens_to_export_gets_no_load(server):
    result = CliRunner().invoke(bench_command, env={"URL": server.url})
    assert isinstance(result.exception, InputError)
    assert "MODEL" in str(result.exception)
    assert not server.seen


@pytest.mark.parametrize("value", ["0", "-1", "nan", "inf", "soon"])
def test_a_latency_limit_must_be_a_positive_number(value):
    result = CliRunner().invoke(tune_command, env={"MAX_LATENCY_MS": value})
    assert result.exit_code == 2
    assert "--max-latency-ms" in result.stderr
