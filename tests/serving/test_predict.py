import gzip
import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from tests.preprocessing.pictures import HEIC, STORED_AS, cat, exif, plain, saved
from tests.serving.folders import LABELS, NAME, SHA256, is_answer_to, scores_of
from tests.serving.process import finish, until
from torchcrate.serving.server.http.app import GUARDED_ROUTES, HEALTH_ROUTES

CAT = saved(cat((90, 60)))
RED, BLUE = plain("red"), plain("blue")


@pytest.mark.parametrize("path", ["/predict", "/invocations"])
@pytest.mark.parametrize(
    "content_type", ["", "image/jpeg", "application/x-www-form-urlencoded", "multipart/form-data; boundary=x"]
)
def test_a_raw_body_is_judged_by_content(server, path, content_type):
    answer = server.http.post(path, content=CAT, headers={"Content-Type": content_type}).json()
    assert is_answer_to(CAT, answer)
    assert [item["label"] for item in answer["predictions"]] == [
        LABELS[i] for i in scores_of(CAT).argsort()[:4:-1]
    ]


@pytest.mark.parametrize(
    "part", [("cat.txt", CAT, "text/plain"), (None, CAT), ("chat é.png", CAT)], ids=range(3)
)
def test_a_form_with_any_field_name(server, part):
    response = server.http.post("/predict", files={"whatever": part}, data={"note": "no picture"})
    assert is_answer_to(CAT, response.json())


def test_chunked_and_compressed_bodies(server):
    assert is_answer_to(CAT, server.http.post("/predict", content=iter([CAT[:99], CAT[99:]])).json())
    two_members = gzip.compress(CAT[:99]) + gzip.compress(CAT[99:])
    response = server.http.post("/predict", content=two_members, headers={"Content-Encoding": "gzip"})
    assert is_answer_to(CAT, response.json())


def test_a_turned_picture_gets_the_upright_answer(server):
    turned = saved(cat((90, 60)).transpose(STORED_AS[6]), exif=exif(6))
    assert is_answer_to(CAT, server.http.post("/predict", content=turned).json())


def test_several_pictures_keep_their_order_and_a_bad_one_fails_alone(server):
    large = saved(cat(), "BMP")
    files = [("f", ("é.png", RED)), ("f", ("phone.jpg", HEIC)), ("g", ("b.bmp", large))]
    response = server.http.post("/predict", files=files)
    first, second, third = response.json()["results"]
    assert response.status_code == 200
    assert (first["name"], second["name"], second["status"]) == ("é.png", "phone.jpg", 400)
    assert is_answer_to(RED, first) and is_answer_to(large, third) and "HEIC" in second["error"]
    assert server.http.post("/predict", files=[("f", HEIC), ("f", b"")]).status_code == 400


@pytest.mark.parametrize(("top_k", "count"), [("1", 1), ("", 5), ("10", 10), ("999", 10)])
def test_top_k(server, top_k, count):
    assert len(server.http.post(f"/predict?top_k={top_k}", content=CAT).json()["predictions"]) == count


@pytest.mark.parametrize(
    "query", ["top_k=0", "top_k=-1", "top_k=2.5", "top_k=²", "min_score=nan", "min_score=2"]
)
def test_bad_parameters(server, query):
    response = server.http.post(f"/predict?{query}", content=CAT)
    assert response.status_code == 422 and query.split("=")[0] in response.json()["error"]


FORM = {"Content-Type": "multipart/form-data; boundary=x"}


@pytest.mark.parametrize(
    ("body", "headers", "status", "reason"),
    [
        (b"", {}, 400, "empty"),
        (HEIC, {"Content-Type": "image/jpeg"}, 400, "HEIC"),
        (CAT[:500], {}, 400, "cut short"),
        (b"junk", FORM, 400, "form cannot be read"),
        (b"junk", {"Content-Type": "multipart/form-data"}, 400, "no boundary"),
        (b"--x--\r\n", FORM, 400, "no picture"),
        (b'--x\r\nContent-Disposition: form-data; name="f"\r\n\r\n' + CAT, FORM, 400, "closing boundary"),
        (CAT, {"Content-Encoding": "gzip"}, 400, "Content-Encoding"),
        (gzip.compress(CAT)[:-9], {"Content-Encoding": "gzip"}, 400, "cut short"),
        (CAT, {"Content-Encoding": "br"}, 415, "gzip or deflate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_gets_its_reason(server, body, headers, status, reason):
    response = server.http.post("/predict", content=body, headers=headers)
    assert response.status_code == status and reason in response.json()["error"]


def test_concurrent_requests_get_their_own_answers_beside_bad_ones(server):
    pictures = [plain((n, 255 - n, n * 7 % 256)) if n % 5 else CAT[:500] for n in range(200)]
    with ThreadPoolExecutor(32) as pool:
        answers = list(pool.map(lambda picture: finish(server.begin(picture)), pictures))
    for n, (picture, (status, answer)) in enumerate(zip(pictures, answers, strict=True)):
        assert is_answer_to(picture, answer) if n % 5 else status == 400
    assert not is_answer_to(pictures[1], answers[2][1])


def test_torchserve(server):
    scores = scores_of(CAT)
    expected = pytest.approx({LABELS[index]: scores[index] for index in scores.argsort()[-5:]}, abs=1e-4)
    assert server.http.get("/ping").json() == {"status": "Healthy"}
    assert server.http.put(f"/predictions/{NAME}", content=CAT).json() == expected
    assert server.http.post("/predictions/tiny-net/1.0", files={"data": CAT}).json() == expected
    for path in ("/predictions/other", f"/predictions/{NAME}/2"):
        response = server.http.post(path, content=CAT)
        assert response.status_code == 404 and NAME in response.json()["error"]


def test_a_detector(detector):
    picture = plain("red", (400, 200))
    found = detector.http.post("/predict", content=picture).json()["detections"]
    assert [item["box"] for item in found] == [[100, 50, 300, 150], [0, 0, 75, 37.5]]
    assert len(detector.http.post("/predict?min_score=0.5", content=picture).json()["detections"]) == 1
    in_torchserves_form = detector.http.post(f"/predictions/{NAME}", content=picture).json()
    assert in_torchserves_form == [{"class 1": [100, 50, 300, 150], "score": pytest.approx(0.9)}]


@pytest.mark.parametrize(("path", "status"), [("/nowhere", 404), ("/predict", 405)])
def test_other_errors_are_json_too(server, path, status):
    response = server.http.get(path)
    assert response.status_code == status and response.json()["error"]


def test_a_header_and_a_metric_name_the_weights(server):
    assert server.http.post("/predict", content=CAT).headers["X-Torchcrate-Weights"] == f"sha256:{SHA256}"
    assert server.metric("torchcrate_model_info", weights=f"sha256:{SHA256}", device="cpu") == 1


def test_metrics_count_requests_by_route(server):
    def counts():
        return [
            server.metric("torchcrate_requests_total", route="/predict", status="200"),
            server.metric("torchcrate_requests_total", route="/predict", status="400"),
            server.metric("torchcrate_requests_total", route="other", status="404"),
            server.metric("torchcrate_request_duration_seconds_count", route="/predict"),
            server.metric("torchcrate_batch_size_sum"),
        ]

    before = counts()
    for path, body in [("/predict", RED), ("/predict", BLUE), ("/predict", HEIC), ("/made/up", RED)]:
        server.http.post(path, content=body)
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [2, 1, 1, 3, 2]
    assert (server.metric("torchcrate_ready"), server.metric("torchcrate_queue_depth")) == (1, 0)


def test_each_log_line_is_json_whatever_the_client_sends(server):
    server.http.get('/two%0Alines"%ff')
    (entry,) = until(lambda: [entry for entry in server.events("request") if "lines" in entry["path"]])
    assert (entry["method"], entry["status"], entry["path"][:10]) == ("GET", 404, "/two\nlines")
    assert all({"time", "level", "event"} <= json.loads(line).keys() for line in server.output().splitlines())


def test_the_openapi_document_lists_every_route(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    described = {path: item.keys() - {"parameters"} for path, item in paths.items()}
    routes = HEALTH_ROUTES + GUARDED_ROUTES
    assert described == {path: set(methods.lower().split()) for methods, path, *_ in routes}
    operations = [paths[path][method] for path in described for method in described[path]]
    assert all(operation["summary"] for operation in operations)
    assert len({operation["operationId"] for operation in operations}) == len(operations)


@pytest.mark.parametrize("which", ["server", "detector"])
def test_answers_match_the_openapi_document(request, which):
    http = request.getfixturevalue(which).http
    document = http.get("/openapi.json").json()
    for files in ([("f", RED)], [("f", RED), ("f", HEIC)], [("f", HEIC)]):
        response = http.post("/predict", files=files)
        described = document["paths"]["/predict"]["post"]["responses"][str(response.status_code)]
        schema = {**described["content"]["application/json"]["schema"], "components": document["components"]}
        jsonschema.validate(response.json(), schema)
