"""Pages of PDFs: the user's own, and a made-up report that no cache has seen."""

import io
import random
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain

import pybase64

from ..engine.config import EngineConfig
from ..engine.errors import VergenceError
from ..frontend.errors import RequestError
from ..frontend.media.pages import ALL_PAGES, chosen_pages, parse_pages, split_pages
from ..frontend.media.pdf import Pdf
from ..frontend.prompts.text_layer import as_running_text
from .client import Json
from .extra import require_pages

DOCUMENT_MODEL = "ibm-granite/granite-docling-258M"
PROMPT = "Convert this page to docling."
DPI = EngineConfig().pdf_dpi

SECTIONS = {
    "The harbour": (
        "The outer wall was repointed between April and June, and the two cranes on the north quay "
        "passed their inspection. Silt has again built up along the approach, so that larger boats "
        "must now wait for half tide. A survey in the autumn put the amount at nine thousand cubic "
        "metres, and the board has asked three firms to bid for its removal. Until the work is "
        "done, skippers should keep to the eastern side of the channel, where the buoys have been "
        "moved."
    ),
    "The ferry": (
        "More people crossed the bay than in any year since records began. Most came in July and "
        "August, when the boat often sailed full and an extra evening trip was added at short "
        "notice. The older of the two engines failed twice, costing eleven days of service, and "
        "parts for it are no longer made. We propose to replace it next winter with an electric "
        "motor, for which a regional grant would cover a little over half of the price."
    ),
    "Buildings": (
        "The roof of the customs house leaked during the February storms and damaged several maps "
        "in the museum below. They have been dried and flattened by a conservator, and the slates "
        "were renewed before Easter. The bakery has signed a lease for five more years. The net "
        "loft stands empty, although a sailmaker and a rowing club have both shown interest, and "
        "a decision is expected at the spring meeting."
    ),
    "Money": (
        "Income rose faster than costs, mainly because of visitors' moorings and the car park. "
        "Insurance went up sharply, as it did at every port on this coast, while the bill for "
        "lighting fell by a third after the lamps were changed. The surplus has been added to the "
        "reserve for dredging. Fees for local fishing boats will stay as they are, and those for "
        "yachts will follow inflation from the first of May."
    ),
}
TABLE_HEAD = ["Season", "Landings", "Passengers", "Income"]
SEASONS = ["Winter", "Spring", "Summer", "Autumn"]


@dataclass(frozen=True)
class PdfPage:
    name: str
    data: bytes  # of the whole file
    number: int = 1

    @property
    def text_layer(self) -> str:
        with closing(Pdf(io.BytesIO(self.data), DPI)) as pdf:
            return as_running_text(pdf.text_layer(pdf.page(self.number)))

    def png(self) -> bytes:
        """The pixels that a server renders, without the text layer."""
        with closing(Pdf(io.BytesIO(self.data), DPI)) as pdf:
            pdf.render(pdf.page(self.number)).save(file := io.BytesIO(), "PNG", compress_level=1)
        return file.getvalue()

    def messages(self, prompt: str) -> list[Json]:
        url = f"data:application/pdf;base64,{pybase64.b64encode_as_string(self.data)}"
        file = {"type": "file", "file": {"file_data": url, "pages": str(self.number)}}
        return [{"role": "user", "content": [file, {"type": "text", "text": prompt}]}]


def read_pages(names: Iterable[str]) -> Iterator[PdfPage]:
    """Each name is a PDF, or some of its pages as in FILE#page=1-3."""
    for name in names:
        path, pages = split_pages(name)
        try:
            data = path.read_bytes()
            with closing(Pdf(io.BytesIO(data), DPI)) as pdf:
                ranges = chosen_pages(parse_pages(pages) if pages else ALL_PAGES, len(pdf))
        except (OSError, ValueError, RequestError) as error:
            raise VergenceError(f"Cannot read {name}: {error}") from None
        yield from (PdfPage(f"{path.name}#page={n}", data, n) for n in chain(*ranges))


def report_page(seed: int) -> PdfPage:
    """A full page with headings, prose and a table. The seed sets its figures and its margins."""
    require_pages()
    from reportlab.lib.styles import getSampleStyleSheet
    from reportlab.platypus import Flowable, Paragraph, SimpleDocTemplate, Spacer, Table

    rng, styles, file = random.Random(seed), getSampleStyleSheet(), io.BytesIO()
    story: list[Flowable] = [
        Paragraph(f"No. {rng.randrange(10**8, 10**9)}", styles["BodyText"]),  # in the first tile
        Paragraph("Selby Point: the year in review", styles["Title"]),
    ]
    for heading, text in SECTIONS.items():
        story += [Paragraph(heading, styles["Heading2"]), Paragraph(text, styles["BodyText"])]
    rows = [[season, *(str(rng.randrange(1000, 10_000)) for _ in range(3))] for season in SEASONS]
    grid = [("GRID", (0, 0), (-1, -1), 0.5, "black")]
    story += [Spacer(0, 24), Table([TABLE_HEAD, *rows], colWidths=100, style=grid)]
    shift = rng.uniform(-8, 8)  # so that tiles with ink are new too
    margins = {
        "leftMargin": 72 + shift,
        "rightMargin": 72 - shift,
        "topMargin": rng.uniform(64, 80),
    }
    SimpleDocTemplate(file, invariant=True, **margins).build(story)
    return PdfPage("report", file.getvalue())
