"""Renders a PDF's pages as a viewer does. Native code, so only media processes call it."""

import math
import os
from typing import BinaryIO

import pypdfium2 as pdfium
import pypdfium2.raw as pdfium_c
from PIL import Image

from ..errors import InvalidImage
from .limits import MAX_IMAGE_SIDE, MAX_PAGE_CHARACTERS, MAX_PAGE_PIXELS
from .pages import Page

POINTS_PER_INCH = 72
TRAILER_BYTES = 1 << 20  # some writers pad a file after its trailer
DAMAGED = "The PDF is cut off or damaged. Send the whole file, or print it to a new PDF."
LOAD_ERRORS = {
    pdfium_c.FPDF_ERR_SUCCESS: "The PDF has no pages.",
    pdfium_c.FPDF_ERR_PASSWORD: "The PDF is encrypted with a password. Save a copy without it.",
    pdfium_c.FPDF_ERR_SECURITY: "The PDF is encrypted for certain readers. Save a copy without.",
}


class Pdf:
    def __init__(self, file: BinaryIO, dpi: int) -> None:
        self._dpi = dpi
        self._scale = dpi / POINTS_PER_INCH
        if _is_cut_off(file):  # PDFium would mend it, and draw what is missing as blank
            raise InvalidImage(DAMAGED)
        try:
            self._document = pdfium.PdfDocument(file)
        except pdfium.PdfiumError as error:
            raise InvalidImage(LOAD_ERRORS.get(error.err_code, DAMAGED)) from None  # pyright: ignore[reportCallIssue, reportArgumentType]
        if self._document.get_formtype() == pdfium_c.FORMTYPE_XFA_FULL:
            self.close()
            raise InvalidImage(
                "The PDF is a dynamic XFA form, whose pages hold none of its content. Print it to "
                "a new PDF in Adobe Reader."
            )
        self._document.init_forms()
        if self._document.formenv:  # the tint that invites typing is no part of the page
            pdfium_c.FPDF_RemoveFormFieldHighlight(self._document.formenv)

    def __len__(self) -> int:
        return len(self._document)

    def page(self, number: int) -> Page:
        """Its size is that of its crop box, once rotated."""
        points = self._document.get_page_size(number - 1)
        width, height = (math.ceil(side * self._scale) for side in points)
        if width * height > MAX_PAGE_PIXELS or max(width, height) > MAX_IMAGE_SIDE:
            raise InvalidImage(
                f"Page {number} would have {width}x{height} pixels at {self._dpi} dpi, and the "
                f"limit is {MAX_PAGE_PIXELS // 10**6} megapixels. Scale the page down, or lower "
                "--pdf-dpi."
            )
        return Page(number, number - 1, (width, height))

    def render(self, page: Page) -> Image.Image:
        bitmap = self._document[page.index].render(self._scale, rev_byteorder=True)  # pyright: ignore[reportArgumentType]
        return bitmap.to_pil().convert("RGB")

    def text_layer(self, page: Page) -> str:
        """In the order in which it is drawn, with lines as they were set."""
        layer = self._document[page.index].get_textpage()
        count = min(layer.count_chars(), MAX_PAGE_CHARACTERS)
        return layer.get_text_range(count=count) if count else ""

    def close(self) -> None:
        self._document.close()


def _is_cut_off(file: BinaryIO) -> bool:
    """In a whole file, the trailer follows the last object."""
    file.seek(max(file.seek(0, os.SEEK_END) - TRAILER_BYTES, 0))
    tail = file.read()
    return tail.rfind(b"startxref") <= tail.rfind(b"endobj")
