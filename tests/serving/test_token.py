import pytest

from tests.preprocessing.pictures import plain
from tests.serving.process import started
from torchcrate.serving.server.http.app import GUARDED_ROUTES, HEALTH_ROUTES

TOKEN = "s3cret-token"


@pytest.fixture(scope="module")
def guarded(folder, tmp_path_factory):
    with started(
        folder, tmp_path_factory.mktemp("guarded"), token=f"{TOKEN}\n", served_name="pets"
    ) as running:
        yield running


def ask(server, route, **options):
    methods, path, *_ = route
    return server.http.request(methods.split()[0], path.format(model="pets", version=1), **options)


@pytest.mark.parametrize("route", GUARDED_ROUTES, ids=lambda route: route[1])
def test_a_route_needs_the_token(guarded, route):
    refused = ask(guarded, route)
    assert refused.status_code == 401 and "WWW-Authenticate" in refused.headers
    assert "X-Torchcrate-Weights" not in refused.headers
    assert ask(guarded, route, headers={"Authorization": f"Bearer {TOKEN}"}).status_code in (200, 400)


@pytest.mark.parametrize(("name", "status"), [("pets", 200), ("tiny_net", 200), ("other", 404)])
def test_a_renamed_model_keeps_its_own_name_too(guarded, name, status):
    assert guarded.http.get(f"/v2/models/{name}/ready").status_code == status


@pytest.mark.parametrize("route", HEALTH_ROUTES, ids=lambda route: route[1])
def test_health_needs_none(guarded, route):
    assert ask(guarded, route).status_code == 200


@pytest.mark.parametrize(
    "header",
    ["Bearer", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}x", TOKEN, f"Other {TOKEN}", "Basic !é", "Bearer é"],
)
def test_wrong_tokens(guarded, header):
    response = guarded.http.post("/predict", content=plain("red"), headers={"Authorization": header.encode()})
    assert response.status_code == 401


def test_a_browser_gives_it_as_a_password(guarded):
    assert guarded.http.get("/").headers["WWW-Authenticate"].startswith("Basic")
    assert guarded.http.post("/predict", content=plain("red"), auth=("anyone", TOKEN)).status_code == 200
    assert guarded.http.post("/predict", content=plain("red"), auth=(TOKEN, "wrong")).status_code == 401
    assert TOKEN not in guarded.output()
