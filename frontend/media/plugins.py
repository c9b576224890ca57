"""Pillow's settings. They are global, so only a media process makes them."""

import pi_heif
from PIL import AvifImagePlugin, Image, PngImagePlugin

from ...engine.sizing.host import usable_cores
from .limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS


def configure_pillow() -> None:
    Image.MAX_IMAGE_PIXELS = MAX_IMAGE_PIXELS // 2  # Pillow refuses at twice its setting
    Image.init()
    PngImagePlugin.MAX_TEXT_CHUNK = MAX_IMAGE_BYTES  # XMP or a colour profile, decompressed
    AvifImagePlugin.DEFAULT_MAX_THREADS = usable_cores()
    pi_heif.register_heif_opener(
        decode_threads=usable_cores(), thumbnails=False, depth_images=False, aux_images=False
    )
