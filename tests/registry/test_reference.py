import subprocess
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchcrate.builder.reference import Reference, prefix, repository_name
from torchcrate.builder.registry.transport import address

DIGEST = f"sha256:{'a' * 64}"

WORDS = st.text("abc019", min_size=1, max_size=6)
COMPONENTS = st.builds("{}{}{}".format, WORDS, st.sampled_from(["", ".", "_", "__", "-", "---"]), WORDS)
REFERENCES = st.builds(
    Reference,
    st.sampled_from(["localhost", "localhost:5000", "a-b.example", "Host", "[::1]:65535", "10.0.0.1"]),
    st.lists(COMPONENTS, min_size=1, max_size=4).map("/".join),
    st.none() | st.builds("{}{}".format, st.sampled_from("aZ0_"), st.text("aZ0_.-", max_size=127)),
    st.none() | st.just(DIGEST),
)
NOISE = st.sampled_from([*"/:@.-_[]aA0 \n\0%?#\\é٣", "", "..", "://", "65536", "a" * 64, "sha256:", DIGEST])


@st.composite
def damaged(draw):
    """Random text seldom comes near the grammar; a good reference with a few edits does."""
    text = str(draw(REFERENCES))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(text)))
        text = text[:start] + draw(NOISE) + text[start + draw(st.integers(0, 2)) :]
    return text


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("net", (None, "net")),
        ("team/net:v1", (None, "team/net", "v1")),
        ("localhost:5000", (None, "localhost", "5000")),
        ("localhost/net", ("localhost", "net")),
        (f"[::1]:5000/a/b:_x@{DIGEST}", ("[::1]:5000", "a/b", "_x", DIGEST)),
    ],
)
def test_parts(text, parts):
    assert Reference.parse(text) == Reference(*parts)


@pytest.mark.parametrize(
    "text",
    [
        *("", "Net", "net:", "net:1+cu130", "net\n", "a___b", "a/../b", "a//b", "net@sha256:abc", "a" * 256),
        *(
            "https://a.io/net",
            "u:p@a.io/net",
            "a.io:0/net",
            "a.io:65536/net",
            "[:::]/net",
            f"{'a' * 64}.io/net",
        ),
    ],
)
def test_what_is_no_reference_gets_a_remedy(text):
    with pytest.raises(ValueError, match=r"^Give "):
        Reference.parse(text)


@given(REFERENCES)
def test_every_reference_reads_back(reference):
    assert Reference.parse(str(reference)) == reference


@settings(max_examples=300)
@given(damaged() | st.text())
def test_any_text_is_refused_or_kept_whole_and_safe_in_a_url(text):
    try:
        parsed = Reference.parse(text)
    except ValueError as error:
        assert str(error).startswith("Give ")
        return
    assert str(parsed) == text
    path = f"/v2/{parsed.repository}/manifests/{parsed.digest or parsed.tag or 'latest'}"
    assert address(f"https://example.test{path}").raw_path.decode() == path


@pytest.mark.slow
@given(damaged())
def test_skopeo_takes_what_the_parser_takes(text):
    with suppress(ValueError):
        parsed = Reference.parse(text)
        # An old skopeo knows no IPv6 or one-word hosts, and an archive's name cannot have a digest.
        if parsed.host and (parsed.host == "localhost" or "." in parsed.host):
            name = f"docker-archive:/dev/null:{parsed.name}:{parsed.tag or 'latest'}"
            said = subprocess.run(["skopeo", "inspect", name], capture_output=True, text=True).stderr
            assert "manifest.json" in said, said


@given(st.text() | st.text("aB._-", max_size=70), st.text("aB._-", max_size=70))
def test_any_model_name_gives_its_own_repository(first, second):
    name = repository_name(first)
    assert Reference.parse(f"example.test/{name}:{name}").repository == name
    assert "__" not in name
    assert "--" not in name
    assert (name == repository_name(second)) == (first.lower() == second.lower())


@given(damaged())
def test_a_prefix_that_is_accepted_can_stand_before_a_model(text):
    try:
        accepted = prefix(text)
    except ValueError as error:
        assert str(error).startswith("Give ")
    else:
        assert Reference.parse(f"{accepted}/net").name == f"{accepted}/net"


def test_a_pasted_prefix_is_cleaned():
    assert prefix("https://ghcr.io/team/") == "ghcr.io/team"
