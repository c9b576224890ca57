"""PDFs and TIFFs of several pages, as a viewer counts and shows them."""

import io
from contextlib import closing

import numpy as np
import pypdfium2
import pytest
import tifffile
from PIL import Image
from reportlab.lib.pdfencrypt import StandardEncryption

from support.pdfs import pdf, scan
from support.photos import encoded, noise
from vergence.frontend.errors import InvalidImage, TooManyImages
from vergence.frontend.media.pages import chosen_pages, parse_pages, split_pages
from vergence.frontend.media.pdf import Pdf
from vergence.frontend.media.tiff import Tiff
from vergence.frontend.prompts.text_layer import as_running_text

A, B, C = (noise(seed, (48, 48)) for seed in range(3))


def rendered(data, dpi=144):
    with closing(Pdf(io.BytesIO(data), dpi) if b"%PDF" in data else Tiff(io.BytesIO(data))) as file:
        return [np.asarray(file.render(file.page(n + 1))) for n in range(len(file))]


def edited(data, edit):
    with closing(pypdfium2.PdfDocument(data)) as document:
        edit(document[0])
        document.save(file := io.BytesIO())
    return file.getvalue()


def several(first, *others, **options):
    others = [image.copy() for image in others]  # Pillow keeps the settings of an earlier save
    return encoded(first, "TIFF", save_all=True, append_images=others, **options)


@pytest.mark.parametrize("write", [scan, several])
async def test_each_page_is_the_image_that_it_shows(loader, allowed_folder, write):
    expected = [item.digest for item in await loader.load(*map(encoded, (A, B, C)))]
    (path := allowed_folder / write.__name__).write_bytes(data := write(A, B, C))
    for source in (data, path.as_uri()):
        assert [item.digest for item in await loader.load(source)] == expected


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_rotation_and_the_crop_box(degrees):
    def turn_and_crop(page):
        page.set_rotation(degrees)
        page.set_cropbox(4, 0, 24, 12)  # from the bottom left, in points

    (page,) = rendered(edited(scan(A), turn_and_crop))
    assert np.array_equal(page, np.rot90(np.asarray(A)[24:, 8:], -degrees // 90))


def test_the_resolution_follows_the_flag_and_paper_is_white():
    (page,) = rendered(pdf(lambda canvas: None), dpi=300)
    assert page.shape == (150, 300, 3) and page.min() == 255


@pytest.mark.parametrize(
    "draw",
    [
        lambda canvas, filled: canvas.acroForm.textfield("Ada" * filled, name="a", width=60),
        lambda canvas, filled: canvas.acroForm.checkbox(checked=filled, name="a"),
        lambda canvas, filled: filled and canvas.highlightAnnotation("", (5, 5, 60, 20)),
    ],
    ids=["text field", "check box", "highlight"],
)
def test_filled_forms_and_annotations_are_drawn(draw):
    empty, filled = (rendered(pdf(lambda c, on=on: draw(c, on)))[0] for on in (False, True))
    assert (empty != filled).any(axis=-1).sum() > 50


def test_the_text_layer_is_read_as_running_text():
    def draw(canvas):
        for row, line in enumerate(lines):
            canvas.drawString(10, 80 - 14 * row, line)

    lines = ["Title", "A first line that ends in a hyphen-", "ated word, then one as long as that"]
    lines += ["and a third, which is as long again", "and a last.", "Another paragraph is here."]
    with closing(Pdf(io.BytesIO(pdf(draw, size=(300, 100))), 144)) as file:
        layer = file.text_layer(file.page(1))
    paragraph = " ".join(lines[1:5]).replace("- ", "")
    assert as_running_text(layer) == f"Title\n{paragraph}\n{lines[5]}"


def test_a_file_that_only_forbids_copying_or_has_bytes_around_it_is_read():
    def draw(canvas):
        canvas.drawString(5, 5, "Hello")

    locked = pdf(draw, encrypt=StandardEncryption("", "owner", canCopy=0))
    for data in (locked, b"Content-Type: pdf\r\n\r\n" + pdf(draw), pdf(draw) + bytes(5000)):
        assert np.array_equal(rendered(data), rendered(pdf(draw)))


REFUSED = {
    "encrypted with a password": pdf(lambda canvas: None, encrypt="secret"),
    "cut off or damaged": scan(A, B)[:-400],
    "Send the whole file": b"%PDF-1.7\nstartxref\n9\n%%EOF",
    "Page 1 would have 28800x28800 pixels": pdf(lambda canvas: None, size=(14400, 14400)),
}


@pytest.mark.parametrize("words", REFUSED)
async def test_a_refusal_names_the_part_and_the_cause(loader, words):
    with pytest.raises(InvalidImage, match=words) as refusal:
        await loader.load(encoded(A), REFUSED[words])
    assert refusal.value.param == "images[1]"


async def test_too_many_pages_are_refused_with_the_ways_round(loader):
    with pytest.raises(TooManyImages, match=r'1000 pages.*"pages".*vergence batch'):
        await loader.load(pdf(*[lambda canvas: None] * 1000))


def test_each_page_of_a_tiff_has_its_own_mode():
    pages = [A.convert("P"), B.convert("L"), C.convert("1"), A.convert("CMYK")]
    expected = [np.asarray(page.convert("RGB")) for page in pages]
    assert np.array_equal(rendered(several(*pages)), expected)


def test_a_tiffs_thumbnail_is_no_page():
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        writer.write(np.asarray(A))
        writer.write(np.asarray(A)[::4, ::4], subfiletype=1)
        writer.write(np.asarray(B))
    assert np.array_equal(rendered(file.getvalue()), [A, B])


def test_a_fax_is_not_squashed():
    fax = Image.new("1", (204, 98), 1)
    pages = rendered(several(fax, fax, dpi=(204, 98), compression="group3"))
    assert [page.shape for page in pages] == [(204, 204, 3)] * 2


@pytest.mark.parametrize(
    ("text", "pages"),
    [("1-3,7", [1, 2, 3, 7]), (" 8- , 2, ", [8, 9, 2]), ("2 – 3", [2, 3]), ("4,4", [4, 4])],
)
def test_pages_as_people_type_them(text, pages):
    assert [page for each in chosen_pages(parse_pages(text), 9) for page in each] == pages


@pytest.mark.parametrize(
    ("text", "says"),
    [("0", "from 1"), ("3-1", "backwards"), ("", "no list"), ("1;2", "no list"), ("-1", "no list")],
)
def test_wrong_pages(text, says):
    with pytest.raises(ValueError, match=says):
        parse_pages(text)


def test_a_name_may_choose_pages_unless_a_file_has_that_name(tmp_path):
    name = f"{tmp_path}/a.pdf#page=2-3"
    assert split_pages(name) == (tmp_path / "a.pdf", "2-3")
    (odd := tmp_path / "a.pdf#page=2-3").touch()
    assert split_pages(name) == (odd, None)
