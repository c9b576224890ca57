"""PDFs from reportlab, which shares no code with the library that reads them."""

import io

from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

from .photos import data_url

POINTS_PER_PIXEL = 0.5  # at the default of 144 dpi


def pdf(*pages, size=(72, 36), **options):
    """Each page is a function that draws it on a canvas."""
    canvas = Canvas(file := io.BytesIO(), size, invariant=True, **options)
    for draw in pages:
        draw(canvas)
        canvas.showPage()
    canvas.save()
    return file.getvalue()


def scan(*images, text=""):
    """Pages that render to these very pixels, with an invisible text layer as OCR leaves it."""

    def page(image):
        def draw(canvas):
            size = [side * POINTS_PER_PIXEL for side in image.size]
            canvas.setPageSize(size)
            canvas.drawImage(ImageReader(image), 0, 0, *size)
            canvas.drawString(0, 0, text, mode=3)

        return draw

    return pdf(*map(page, images))


def file_part(data, **fields):
    return {"type": "file", "file": {"file_data": data_url(data), **fields}}
