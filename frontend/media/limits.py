"""The fixed limits on media."""

from typing import Literal

Kind = Literal["image", "video"]

MIB = 1 << 20

MAX_IMAGE_BYTES = 64 * MIB
MAX_IMAGE_PIXELS = 256_000_000
MAX_IMAGE_SIDE = 1 << 17  # resizing needs 48 bytes for each pixel along a side
MAX_PAGE_PIXELS = 100_000_000  # of a PDF; A0 at 144 dpi has 32 million
MAX_PAGE_CHARACTERS = 1 << 16  # that are read from its text layer
MAX_VIDEO_BYTES = 256 * MIB
MAX_VIDEO_FRAMES = 216_000  # in the file: two hours at 30 fps
MAX_FRAME_PIXELS = 36_000_000  # 8K
MAX_REQUEST_FETCHED_BYTES = 256 * MIB  # from URLs and files
MAX_TOTAL_FETCHED_BYTES = 512 * MIB
SMALL_FETCH_BYTES = 16 * MIB  # a prompt with less, such as one photo, may use the spare bytes
SPARE_FETCHED_BYTES = 128 * MIB

FETCH_TIMEOUT_S = 20.0
MAX_REDIRECTS = 5
MAX_CONNECTIONS, SPARE_CONNECTIONS = 256, 256  # a prompt may have one of the spares
MAX_LOOKUPS, SPARE_LOOKUPS = 32, 256  # likewise

HEADER_TIMEOUT_S = 10.0
DECODE_TIMEOUT_S = 60.0
MAX_QUEUE_WAIT_S = 300.0
MAX_DECODERS = 16
MAX_TORCH_DECODERS = 4  # each takes 700 MB


def mebibytes(size: float) -> str:
    return f"{size / MIB:.4g} MiB"
