"""What the contact sheet and the scatter plot share. They are drawn with Pillow alone."""

from typing import TYPE_CHECKING

from batchline._errors import require
from batchline._formats.images import pillow
from batchline._io.atomic import new_file

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageDraw import ImageDraw

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
PAPER = (255, 255, 255)
_INK = (40, 40, 40)


def printable(text: str) -> str:
    """Names and messages come from the data, and must not move the cursor or begin a line."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def save(image: "Image", path: str) -> None:
    with new_file(path) as file:
        image.save(file, pillow().registered_extensions()["." + path.lower().rpartition(".")[2]])


def canvas(width: int, height: int, size: int) -> tuple["Image", "ImageDraw"]:
    image = pillow().new("RGB", (width, height), PAPER)
    pen = require("PIL.ImageDraw", "vision").Draw(image)
    pen.font = require("PIL.ImageFont", "vision").load_default(size)
    return image, pen


def write(pen: "ImageDraw", x: int, y: int, text: str, width: int) -> None:
    text = shown = printable(text[:200])
    while text and pen.textlength(shown) > width:
        text = text[:-1]
        shown = f"{text}..."
    pen.text((x, y), shown, fill=_INK)


def label_text(label: object) -> str:
    return f"{label:g}" if isinstance(label, float) else str(label)
