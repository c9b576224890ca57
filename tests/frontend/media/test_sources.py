import base64
import os
import textwrap
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.photos import data_url, encoded, noise
from vergence.frontend.errors import ImageFetchFailed, InvalidImage
from vergence.frontend.media.sources import read_data_url

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)
PREFIXES = ["", "data:image/png;base64,", "data:;base64,", " DATA:image/jpeg;charset=utf-8;BASE64,"]


@seeded
@given(
    st.binary(max_size=200),
    st.sampled_from(PREFIXES),
    st.sampled_from([base64.b64encode, base64.urlsafe_b64encode]),
    st.sampled_from(["", "\n", "\r\n"]),
    st.sampled_from([str, quote, lambda text: text.replace("=", "")]),
)
def test_every_spelling_of_base64_is_read(data, prefix, encode, newline, respell):
    lines = textwrap.wrap(encode(data).decode(), 16, break_on_hyphens=False)
    assert read_data_url(prefix + respell(newline.join(lines) + newline)) == data


@seeded
@given(st.sampled_from(PREFIXES), st.text(st.characters()))
def test_any_text_is_read_or_refused(prefix, text):
    try:
        assert isinstance(read_data_url(prefix + text), bytes)
    except InvalidImage as refusal:
        assert refusal.message.encode()


def test_a_long_percent_encoded_url_is_read():
    data = encoded(noise(0, (300, 300)))
    assert read_data_url("data:image/png," + quote(data)) == data


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("data:image/png;base64", "no comma"),
        ("data:image/png;base64,{image}", "not valid base64"),
        ("ftp://example.invalid/cat.png", "ftp:"),
        ("cat.png", "neither a URL nor base64"),
    ],
)
def test_a_bad_url_is_explained(url, words):
    with pytest.raises(InvalidImage, match=words):
        read_data_url(url)


async def test_every_kind_of_source_gives_the_same_item(loader, allowed_folder):
    image, path = noise(1), allowed_folder / "a cat.png"
    image.save(path)
    bare = data_url(image).partition(",")[2]
    items = await loader.load(image, encoded(image), path, str(path), bare, trusted=True)
    items += await loader.load(path.as_uri(), data_url(image), bare)
    assert len({item.digest for item in items}) == 1


async def test_a_client_reads_only_the_allowed_folder(loader, allowed_folder, tmp_path):
    private = tmp_path / "private.png"
    noise(2).save(private)
    (allowed_folder / "link.png").symlink_to(private)
    traversal = f"file://{allowed_folder}/../{tmp_path.name}/private.png"
    for url in (private.as_uri(), (allowed_folder / "link.png").as_uri(), traversal):
        with pytest.raises(ImageFetchFailed, match="--allowed-local-media-path"):
            await loader.load(url)
    with pytest.raises(InvalidImage, match="--allowed-local-media-path"):
        await loader.load(str(private))


async def test_what_is_not_a_file_is_refused(loader, allowed_folder):
    os.mkfifo(allowed_folder / "pipe")
    for name, words in [("pipe", "not a regular file"), ("no.png", "No such"), ("%00", "valid")]:
        with pytest.raises(ImageFetchFailed, match=words):
            await loader.load(f"file://{allowed_folder}/{name}")
    with pytest.raises(ImageFetchFailed, match="No such"):
        await loader.load("missing.jpg", trusted=True)
