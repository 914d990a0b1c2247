"""What each thing looks like: a flat drawing on a 100 x 100 canvas, in any colour."""

from collections.abc import Callable
from functools import cache

from PIL import Image, ImageDraw

RGB = tuple[int, int, int]
INK = (35, 30, 35)
WHITE = (250, 250, 250)
BEAK = (240, 110, 20)
SKIN = (245, 230, 200)
SCALE = 6  # drawn large and shrunk, for smooth edges


class Pen:
    """Shapes take their coordinates as x, y, x, y, ... and are filled with the thing's colour unless told otherwise."""

    def __init__(self, image: Image.Image, colour: RGB) -> None:
        self._draw = ImageDraw.Draw(image)
        self._colour = colour
        self.shade = (colour[0] * 2 // 3, colour[1] * 2 // 3, colour[2] * 2 // 3)

    def oval(self, *box: float, fill: RGB | None = None) -> None:
        self._draw.ellipse([SCALE * x for x in box], fill or self._colour)

    def box(self, *box: float, radius: float = 3, fill: RGB | None = None) -> None:
        self._draw.rounded_rectangle([SCALE * x for x in box], SCALE * radius, fill or self._colour)

    def polygon(self, *points: float, fill: RGB | None = None) -> None:
        self._draw.polygon([SCALE * x for x in points], fill or self._colour)

    def line(self, *points: float, width: int = 2, fill: RGB = INK) -> None:
        self._draw.line([SCALE * x for x in points], fill, SCALE * width, joint="curve")

    def dot(self, x: float, y: float, radius: float, fill: RGB = INK) -> None:
        self.oval(x - radius, y - radius, x + radius, y + radius, fill=fill)


def bell(pen: Pen) -> None:
    pen.dot(50, 13, 7, pen.shade)
    pen.dot(50, 84, 9)
    pen.oval(26, 15, 74, 65)
    pen.polygon(26, 40, 74, 40, 77, 60, 88, 75, 12, 75, 23, 60)
    pen.box(9, 72, 91, 81, radius=4, fill=pen.shade)
    pen.line(40, 26, 35, 34, 33, 52, width=3, fill=WHITE)


def drum(pen: Pen) -> None:
    pen.oval(12, 66, 88, 92, fill=pen.shade)
    pen.oval(12, 61, 88, 87)
    pen.box(12, 42, 88, 75, radius=0)
    pen.line(13, 48, 24, 82, 37, 55, 50, 86, 63, 55, 76, 82, 87, 48, fill=WHITE)
    pen.oval(12, 29, 88, 57, fill=pen.shade)
    pen.oval(16, 31, 84, 53, fill=SKIN)
    for handle, tip in ((12, 42), (88, 58)):
        pen.line(handle, 10, tip, 38, width=3)
        pen.dot(tip, 38, 4)


def phone(pen: Pen) -> None:
    pen.polygon(34, 38, 66, 38, 86, 74, 86, 86, 14, 86, 14, 74)
    pen.box(12, 17, 88, 31, radius=7, fill=pen.shade)
    pen.box(6, 23, 28, 44, radius=6, fill=pen.shade)
    pen.box(72, 23, 94, 44, radius=6, fill=pen.shade)
    pen.dot(50, 63, 18, WHITE)
    for x, y in ((50, 50), (59, 54), (63, 63), (59, 72), (50, 76), (41, 72), (37, 63), (41, 54), (50, 63)):
        pen.dot(x, y, 2.8)


def bird(pen: Pen) -> None:
    pen.line(10, 88, 90, 84, width=4, fill=(95, 65, 40))
    pen.line(48, 68, 46, 86)
    pen.line(57, 68, 58, 85)
    pen.polygon(38, 48, 4, 62, 12, 72, 42, 64, fill=pen.shade)
    pen.oval(30, 32, 76, 72)
    pen.oval(52, 14, 82, 44)
    pen.polygon(80, 24, 96, 30, 80, 34, fill=INK)
    pen.polygon(60, 44, 54, 58, 26, 62, 42, 42, fill=pen.shade)
    pen.dot(72, 26, 2.6)


def duck(pen: Pen) -> None:
    pen.oval(18, 46, 88, 88)
    pen.polygon(70, 52, 96, 40, 87, 70)
    pen.box(27, 32, 45, 60)
    pen.oval(19, 11, 53, 44)
    pen.oval(2, 27, 27, 37, fill=BEAK)
    pen.oval(43, 56, 76, 74, fill=pen.shade)
    pen.dot(30, 23, 3)
    pen.line(4, 86, 17, 82, 30, 87, 43, 82, 56, 87, 69, 82, 82, 87, 96, 82, width=5, fill=(120, 190, 235))


def car(pen: Pen) -> None:
    pen.polygon(18, 50, 31, 26, 65, 26, 80, 50)
    pen.box(3, 47, 97, 72, radius=7)
    pen.polygon(26, 47, 34, 31, 46, 31, 46, 47, fill=(205, 232, 245))
    pen.polygon(51, 47, 51, 31, 62, 31, 72, 47, fill=(205, 232, 245))
    pen.dot(92, 55, 3, WHITE)
    for x in (26, 74):
        pen.dot(x, 72, 11)
        pen.dot(x, 72, 4, WHITE)


def clock(pen: Pen) -> None:
    for x, foot in ((25, 22), (75, 78)):
        pen.dot(x, 20, 12, pen.shade)
        pen.line(50, 55, foot, 93, width=4)
    pen.oval(14, 17, 86, 89)
    pen.dot(50, 53, 27, WHITE)
    for x, y in ((50, 30), (73, 53), (50, 76), (27, 53)):
        pen.dot(x, y, 1.8)
    pen.line(50, 35, 50, 53, 63, 60, width=3)


def cat(pen: Pen) -> None:
    pen.oval(14, 26, 86, 88)
    for side in (-1, 1):
        pen.polygon(50 + 34 * side, 50, 50 + 35 * side, 8, 50 + 6 * side, 30)
        pen.polygon(50 + 30 * side, 36, 50 + 31 * side, 17, 50 + 17 * side, 29, fill=(245, 175, 185))
        pen.dot(50 + 15 * side, 51, 7, (215, 240, 170))
        pen.line(50 + 15 * side, 45, 50 + 15 * side, 57, width=3)
        pen.line(50, 67, 50 + 4 * side, 74, 50 + 10 * side, 73, width=1)
        for y in (59, 68, 77):
            pen.line(50 + 17 * side, 68, 50 + 47 * side, y, width=1)
    pen.polygon(45, 62, 55, 62, 50, 68, fill=INK)


def dog(pen: Pen) -> None:
    pen.oval(23, 13, 77, 78)
    pen.oval(43, 70, 57, 93, fill=(235, 110, 130))
    pen.oval(32, 49, 68, 80, fill=SKIN)
    pen.oval(42, 52, 58, 63, fill=INK)
    pen.line(40, 72, 46, 73, 50, 69, 50, 62, 50, 69, 54, 73, 60, 72)
    for x, ear in ((39, 7), (61, 70)):
        pen.oval(ear, 16, ear + 23, 70, fill=pen.shade)
        pen.dot(x, 40, 3.8)


@cache
def sprite(drawing: Callable[[Pen], None], colour: RGB, side: int) -> Image.Image:
    image = Image.new("RGBA", (100 * SCALE, 100 * SCALE))
    drawing(Pen(image, colour))
    return image.resize((side, side), Image.Resampling.LANCZOS)
