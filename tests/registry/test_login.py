import base64
import json
import logging
import shutil
import threading
import time
from dataclasses import replace

import pytest

from tests.registry.images import assert_reads_back, send, small_image
from tests.registry.proxy import IDENTITY_TOKEN, Answer, Proxy, Server, refusal
from tests.registry.servers import PASSWORD, USER, certificate, docker_registry, write_login
from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.registry import client, inspection
from torchcrate.builder.settings.push import PushSettings

pytestmark = pytest.mark.usefixtures("home")

BASIC = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
AS_USER = f"--src-creds={USER}:{PASSWORD}"


@pytest.fixture
def secured_image(secured_registry, team, tmp_path):
    return small_image(tmp_path, f"{secured_registry.host}/{team}/net")


@pytest.fixture
def token_image(token_proxy, tokens, config, team, tmp_path):
    write_login(config, token_proxy.host)
    return small_image(tmp_path, f"{token_proxy.host}/{team}/net")


def test_tls_and_a_password(secured_registry, secured_image, config, tmp_path, caplog):
    write_login(config, secured_registry.host)
    with caplog.at_level(logging.DEBUG):
        pushed = send(secured_image, registry_ca=secured_registry.ca)

    assert_reads_back(pushed, tmp_path, AS_USER)
    assert "PUT https://" in caplog.text
    assert PASSWORD not in caplog.text
    assert BASIC not in caplog.text


@pytest.mark.parametrize("folder", [".docker/certs.d", ".config/containers/certs.d"])
def test_the_engines_authorities_are_trusted(folder, secured_registry, secured_image, home):
    (certificates := home / folder / secured_registry.host).mkdir(parents=True)
    shutil.copy(secured_registry.ca, certificates / "ca.crt")
    with pytest.raises(StepError, match=f"(?s)not logged in.*docker login {secured_registry.host}"):
        send(secured_image)


@pytest.mark.slow
def test_a_client_certificate_is_presented(home, tmp_path):
    cert, key = certificate(tmp_path, "client")
    with docker_registry(tmp_path / "registry", tls=True, client_ca=cert) as registry:
        image = small_image(tmp_path, f"{registry.host}/net")
        with pytest.raises(StepError):
            send(image, registry_ca=registry.ca)

        (folder := home / ".docker/certs.d" / registry.host).mkdir(parents=True)
        shutil.copy(cert, folder / "client.cert")
        shutil.copy(key, folder)
        assert send(image, registry_ca=registry.ca).transfer.uploaded == 4


def test_an_unknown_authority_is_refused_even_with_plain_http(secured_image):
    with pytest.raises(StepError, match=r"(?s)not trusted.*REGISTRY_CA"):
        send(secured_image, plain_http=True)


def test_a_file_that_is_no_certificate_is_bad_input(secured_image, tmp_path):
    (file := tmp_path / "ca.pem").write_text("not a certificate")
    with pytest.raises(InputError, match=r"Cannot use the certificate .*ca\.pem"):
        send(secured_image, registry_ca=file)


def test_a_wrong_password_is_named_but_not_shown(secured_registry, secured_image, config):
    write_login(config, secured_registry.host, password="wrong-horse")
    with pytest.raises(StepError, match=f"refused the login of {USER}") as caught:
        send(secured_image, registry_ca=secured_registry.ca)
    assert "wrong-horse" not in str(caught.value)


def test_plain_http_beyond_loopback_needs_a_request(proxy, team, tmp_path):
    # Linux delivers 0.0.0.0 to this machine, though it is not a loopback address.
    image = small_image(tmp_path, f"{proxy.host.replace('127.0.0.1', '0.0.0.0')}/{team}/net")
    with pytest.raises(StepError, match="PLAIN_HTTP=1"):
        send(image)
    assert proxy.requests == []
    assert send(image, plain_http=True).transfer.uploaded == 4


def test_a_password_goes_to_no_token_service_without_tls(config, tmp_path):
    with Server().running() as registry, Server().running() as service:
        realm = service.host.replace("127.0.0.1", "0.0.0.0")
        registry.answer = lambda request: Answer(
            401, headers={"WWW-Authenticate": f'Bearer realm="http://{realm}/"'}
        )
        write_login(config, registry.host)
        with pytest.raises(StepError, match="plain HTTP"):
            send(small_image(tmp_path, f"{registry.host}/net"))
    assert service.requests == []


def test_tokens_cover_a_push_and_a_mount_from_a_new_machine(
    token_image, tokens, tmp_path, new_machine, caplog
):
    with caplog.at_level(logging.DEBUG):
        send(token_image, sibling_index=True)
        new_machine()
        pushed = send(small_image(tmp_path, f"{token_image.reference.name}2"))

    assert (pushed.transfer.mounted, pushed.transfer.uploaded) == (2, 2)
    assert not any(secret in caplog.text for secret in (PASSWORD, BASIC, *tokens.issued))
    assert_reads_back(pushed, tmp_path, AS_USER)


def test_an_identity_token_is_exchanged(token_image, token_proxy, tokens, config):
    config.write_text(json.dumps({"auths": {token_proxy.host: {"identitytoken": IDENTITY_TOKEN}}}))
    assert send(token_image).transfer.uploaded == 4
    assert {request.method for request in tokens.requests} == {"POST"}


@pytest.mark.parametrize(("user", "password"), [("reader", PASSWORD), (USER, "wrong-horse")])
def test_a_login_that_may_not_push_is_named(user, password, token_image, token_proxy, config):
    write_login(config, token_proxy.host, user, password)
    with pytest.raises(StepError, match=f"refused the login of {user}"):
        send(token_image)


@pytest.mark.slow
def test_a_token_that_expires_during_an_upload_is_renewed(token_image, token_proxy, tokens, tmp_path):
    def slowly(request):
        tokens.seconds = 300
        time.sleep(3.1)
        statuses.append((answer := token_proxy.forward(request)).status)
        return answer

    statuses, tokens.seconds = [], 2
    token_proxy.inject(lambda request: request.uploads_layer, slowly, times=1)

    assert_reads_back(send(token_image, parallel_uploads=1), tmp_path, AS_USER)
    assert statuses == [401]


def test_uploads_that_are_refused_together_all_go_on(token_image, token_proxy, tmp_path):
    def refuse(request):
        all_in_flight.wait(60)
        return token_proxy.forward(replace(request, headers={**request.headers, "Authorization": "Bearer x"}))

    all_in_flight = threading.Barrier(4)
    token_proxy.inject(lambda request: request.uploads_layer, refuse, times=4)

    assert_reads_back(send(token_image), tmp_path, AS_USER)
    assert len(token_proxy.layer_uploads) == 8


def test_a_token_is_reused_until_it_nears_its_end(token_image, tokens):
    for seconds, expected in ((300, 1), (1e-6, 3)):
        tokens.reset()
        tokens.announced_seconds = seconds
        with client.connect(token_image.reference, PushSettings()) as repository:
            assert [repository.manifest("none") for _ in range(3)] == [None] * 3
        assert len(tokens.issued) == expected


def test_no_other_host_sees_the_login(token_image, token_proxy):
    """Uploads and downloads go to a storage host, which also asks for a login."""

    def hand_over(request):
        answer = token_proxy.forward(request)
        authorization[:] = [request.headers["Authorization"]]
        answer.headers["Location"] = answer.headers["Location"].replace(token_proxy.host, storage.host)
        return answer

    def redirect(request):
        authorization[:] = [request.headers["Authorization"]]
        return Answer(307, headers={"Location": f"http://{storage.host}{request.path}"})

    def store(request):
        return storage.forward(
            replace(request, headers={**request.headers, "Authorization": authorization[0]})
        )

    authorization = []
    with Proxy(token_proxy.upstream).running() as storage:
        storage.inject(lambda request: True, store)
        token_proxy.inject(lambda request: request.method == "POST", hand_over)
        token_proxy.inject(lambda request: request.method == "GET" and "/blobs/" in request.path, redirect)
        pushed = send(token_image)
        assert inspection.inspect(pushed.reference, PushSettings(), remote=True).labels == token_image.labels

        storage.faults.clear()
        storage.inject(
            lambda request: True,
            Answer(401, headers={"WWW-Authenticate": f'Bearer realm="http://{storage.host}/token"'}),
        )
        with pytest.raises(StepError, match="never sent to another host"):
            inspection.inspect(pushed.reference, PushSettings(), remote=True)

    assert len(storage.layer_uploads) == 4
    assert any(request.method == "GET" for request in storage.requests)
    assert not any(
        "Authorization" in request.headers or "/token" in request.path for request in storage.requests
    )


def test_a_secret_that_the_registry_quotes_is_hidden(token_image, token_proxy, tokens):
    token_proxy.inject(
        lambda request: request.method == "POST",
        lambda request: refusal(400, "BAD", f"\x1b[2J{request.headers['Authorization']} {PASSWORD}"),
    )
    with pytest.raises(StepError, match=r"Bearer \*\*\* \*\*\*") as caught:
        send(token_image)
    assert "\x1b" not in str(caught.value)


def test_a_helpers_password_is_asked_for_again_when_it_expires(
    secured_registry, secured_image, config, helper, tmp_path
):
    fresh, stale = (json.dumps({"Username": USER, "Secret": secret}) for secret in (PASSWORD, "expired"))
    helper(f"test -e {tmp_path}/asked && printf %s '{fresh}' || printf %s '{stale}'; touch {tmp_path}/asked")
    config.write_text(json.dumps({"credsStore": "test"}))
    assert send(secured_image, registry_ca=secured_registry.ca).transfer.uploaded == 4


def test_an_open_registry_needs_no_working_helper(proxy, team, config, tmp_path):
    config.write_text(json.dumps({"credsStore": "not-installed"}))
    assert send(small_image(tmp_path, f"{proxy.host}/{team}/net")).transfer.uploaded == 4
