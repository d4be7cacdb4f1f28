import json

import pytest

from tests.registry.servers import PASSWORD, USER, write_login
from torchcrate.builder.errors import TorchcrateError
from torchcrate.builder.reference import Reference
from torchcrate.builder.registry import client, credentials

pytestmark = pytest.mark.usefixtures("home")


@pytest.mark.parametrize(
    "file", [".docker/config.json", "run/containers/auth.json", ".config/containers/auth.json"]
)
@pytest.mark.parametrize("key", ["example.test", "https://example.test/v1/", "example.test/team"])
def test_logins_are_found_where_docker_and_podman_keep_them(file, key, home):
    write_login(home / file, key)
    login = credentials.find("example.test", "team/net")

    assert (login.user, login.secret) == (USER, PASSWORD)
    assert PASSWORD not in repr(login)
    assert credentials.find("example.test:5000", "team/net") is None
    assert (credentials.find("example.test", "team2/net") is None) == key.endswith("team")


@pytest.mark.parametrize(
    ("variable", "value"), [("DOCKER_CONFIG", "."), ("REGISTRY_AUTH_FILE", "config.json")]
)
def test_a_variable_names_the_login_file(variable, value, config, tmp_path, monkeypatch):
    write_login(config, "example.test", user="usual")
    write_login(tmp_path / "config.json", "example.test", user="chosen")
    monkeypatch.setenv(variable, str(tmp_path / value))
    assert credentials.find("example.test", "net").user == "chosen"


def test_docker_hubs_names_are_one_registry(config, helper):
    helper("""printf '{"Username": "%s", "Secret": "x"}' "$(cat)" """)
    config.write_text(json.dumps({"credsStore": "absent", "credHelpers": {"index.docker.io": "test"}}))

    assert client.full_name(Reference.parse("me/net")) == "docker.io/me/net"
    assert client.full_name(Reference.parse("index.docker.io/net")) == "docker.io/library/net"
    assert credentials.find("docker.io", "me/net").user == "https://index.docker.io/v1/"


def test_a_helper_without_the_login_gives_way_to_podman(config, helper, home):
    helper("echo credentials not found in native keychain; exit 1")
    config.write_text(json.dumps({"credsStore": "test", "auths": {"example.test": {}}}))
    write_login(home / "run/containers/auth.json", "example.test")
    assert credentials.find("example.test", "net").user == USER


@pytest.mark.parametrize(
    ("text", "script", "words"),
    [
        ('{"auths": {"example.test": "hunter2', "", "is damaged"),
        ('{"auths": {"example.test": {"auth": "hunter2"}}}', "", "is damaged"),
        ('["hunter2"]', "", "is damaged"),
        ('{"credsStore": "absent"}', "", "cannot run docker-credential-absent"),
        ('{"credsStore": "test"}', "echo hunter2", "not the expected JSON"),
        (
            '{"credsStore": "test"}',
            """echo 'keychain locked {"Secret": "hunter2'; exit 1""",
            "keychain locked",
        ),
    ],
)
def test_a_broken_login_is_named_without_its_secret(text, script, words, config, helper):
    config.write_text(text)
    helper(script)
    with pytest.raises(TorchcrateError, match=words) as caught:
        credentials.find("example.test", "net")
    assert "hunter2" not in str(caught.value)
