"""From a file's bytes, or a caller's own image, to upright 8-bit RGB."""

import io
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from everyflop.core.errors import InputError

MAX_PIXELS = 8192 * 8192
MAX_SIDE = 65_535
# Pillow's other readers are less tried on hostile files, and one of them starts a program.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_STRIP_PIXELS = 1 << 17
# By EXIF's orientation. Pillow's exif_transpose also rewrites the other tags, and fails on some cameras' odd ones.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_image(given: Any) -> Image.Image:
    """Of a file, only the header is read."""
    try:
        image = Image.open(io.BytesIO(given), formats=_FORMATS) if isinstance(given, bytes) else _own_image(given)
    except InputError:
        raise
    except UnidentifiedImageError as error:
        raise InputError("it is not a PNG, JPEG, WebP or GIF file, or its start is damaged") from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise InputError(f"it has more than the limit of {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # Pillow's readers raise many kinds.
        raise InputError(f"it is damaged or cut off ({error!s:.100})") from error
    width, height = image.size
    if not 0 < width * height <= MAX_PIXELS or max(width, height) > MAX_SIDE:
        limits = f"{MAX_PIXELS:,} pixels, and {MAX_SIDE:,} on a side"
        raise InputError(f"it is {width:,} x {height:,}, and an image has from 1 to {limits}")
    return image


def upright_rgb(image: Image.Image) -> Image.Image:
    """Transparency shows white, and an animation its first frame. A caller's image is not changed."""
    try:
        image.load()
        if (turn := _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))) is not None:
            image = image.transpose(turn)
        if image.mode.startswith("I;16"):
            # Pillow would clip these values, and so turn nearly all of the picture white.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            return _on_white(image)
        return image if image.mode == "RGB" else image.convert("RGB")
    except Exception as error:
        raise InputError(f"it is damaged or cut off ({error!s:.100})") from error


def _on_white(image: Image.Image) -> Image.Image:
    """In strips, since compositing holds the GIL."""
    flat, rows = Image.new("RGB", image.size), max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height))).convert("RGBA")
        flat.paste(Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip).convert("RGB"), (0, top))
    return flat


def _own_image(given: Any) -> Image.Image:
    if isinstance(given, Image.Image):
        return given
    if not hasattr(given, "__array__"):
        raise InputError("it needs a URL, which may be a data: URL. Uploaded files and their ids are not supported")
    array = np.asarray(given)
    if array.dtype != np.uint8 or array.ndim not in (2, 3):
        raise InputError(f"an array must be uint8 [height, width, channels], not {array.dtype} {list(array.shape)}")
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
