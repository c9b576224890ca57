"""Sets up Pillow's plug-ins to read what viewers show, where their defaults refuse or misread."""

import struct
from contextlib import suppress
from itertools import product

import pillow_heif
from PIL import AvifImagePlugin, Image, ImageFile, JpegImagePlugin, PngImagePlugin, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from ...engine.sizing.host import usable_cores
from ..errors import InvalidImage
from .limits import MAX_IMAGE_PIXELS
from .rgb import BLACK_IS_ZERO, FLOAT, SIGNED, UNSIGNED, WHITE_IS_ZERO

# Pillow's mode and raw mode for greyscale. libtiff gives samples in this machine's byte order.
GREY_TIFF_MODES = {
    (UNSIGNED, 12): ("I;16", "I;12"),
    (UNSIGNED, 16): ("I;16", "I;16N"),
    (UNSIGNED, 32): ("I", "I;32N"),
    (SIGNED, 8): ("I", "I;8S"),
    (SIGNED, 16): ("I", "I;16NS"),
    (SIGNED, 32): ("I", "I;32NS"),
    (FLOAT, 32): ("F", "F;32NF"),
    (FLOAT, 64): ("F", "F;64NF"),
}


def configure_pillow() -> None:
    """These settings are global, so only a media process makes them."""
    Image.MAX_IMAGE_PIXELS = MAX_IMAGE_PIXELS // 2  # Pillow refuses at twice its setting
    Image.init()
    AvifImagePlugin.DEFAULT_MAX_THREADS = usable_cores()
    pillow_heif.register_heif_opener(
        decode_threads=usable_cores(), thumbnails=False, depth_images=False, aux_images=False
    )
    for marker, (name, description, handler) in JpegImagePlugin.MARKER.items():
        if handler is JpegImagePlugin.APP:
            JpegImagePlugin.MARKER[marker] = name, description, _read_app_segment
    for (sample_format, bits), modes in GREY_TIFF_MODES.items():
        for order, photometric in product((b"II", b"MM"), (WHITE_IS_ZERO, BLACK_IS_ZERO)):
            TiffImagePlugin.OPEN_INFO[order, photometric, (sample_format,), 1, (bits,), ()] = modes


def _read_app_segment(image: JpegImagePlugin.JpegImageFile, marker: int) -> None:
    with suppress(IndexError, struct.error):  # it is read whole before it is parsed
        JpegImagePlugin.APP(image, marker)


class Jpeg(JpegImagePlugin.JpegImageFile):
    """Parses neither the resolution nor an MPO's list of other images, which may be damaged."""

    def _read_dpi_from_exif(self) -> None:
        pass


class Png(PngImagePlugin.PngImageFile):
    """Passes over metadata that is huge or damaged, and is still strict about the pixels."""

    def _open(self) -> None:
        # Up to the first pixels, this setting only skips bad checksums and oversized chunks.
        ImageFile.LOAD_TRUNCATED_IMAGES = True
        try:
            super()._open()
        finally:
            ImageFile.LOAD_TRUNCATED_IMAGES = False
        if self.tile and "transparency" in self.info:
            self._scale_transparent_colour()

    def _scale_transparent_colour(self) -> None:
        """Pillow scales the samples to 8 bits, but not the colour that it compares them with."""
        colour = self.info["transparency"]
        match self.tile[0].args:
            case "L;2":
                self.info["transparency"] = colour * 0x55
            case "L;4":
                self.info["transparency"] = colour * 0x11
            case "RGB;16B":
                self.info["transparency"] = tuple(sample >> 8 for sample in colour)

    def load_end(self) -> None:
        with suppress(OSError, SyntaxError, ValueError):  # from the chunks after the pixels
            super().load_end()


class Tiff(TiffImagePlugin.TiffImageFile):
    """Decodes with libtiff, and names a layout that it cannot read instead of calling it damage."""

    def _setup(self) -> None:
        # Pillow's own reader garbles 16-bit planes and YCbCr, but needs no lengths for the strips.
        lacks_lengths = Tag.StripOffsets in self.tag_v2 and Tag.StripByteCounts not in self.tag_v2
        TiffImagePlugin.READ_LIBTIFF = self._bits > 8 or not lacks_lengths
        try:
            super()._setup()
        except SyntaxError:
            raise self._unsupported() from None
        if self.mode in ("LA", "La", "PA") and self.tag_v2.get(Tag.PlanarConfiguration) == 2:
            raise self._unsupported()  # Pillow would lose the alpha plane

    @property
    def _bits(self) -> int:
        return self.tag_v2.get(Tag.BitsPerSample, (1,))[0]

    def _unsupported(self) -> InvalidImage:
        count = self.tag_v2.get(Tag.SamplesPerPixel, 1)
        sample_format = self.tag_v2.get(Tag.SampleFormat, (UNSIGNED,))[0]
        kind = {SIGNED: "signed", FLOAT: "float"}.get(sample_format, "unsigned")
        return InvalidImage(
            f"The TIFF's layout is not supported: {self._bits}-bit {kind} samples, "
            f"{count} a pixel. Convert it to PNG."
        )
