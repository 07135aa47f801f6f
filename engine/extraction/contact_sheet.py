"""A PNG of labelled inputs, beside the cache."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from tunnelprobe.files import replacing
from tunnelprobe.fonts import plain_font

COLUMNS = 8
_SIDE, _GAP, _LINE = 128, 8, 18  # pixels
_MARK = "Software", "tunnelprobe extract --dry-run"

Tile = tuple[Image.Image, str]


def thumbnail(picture: Image.Image) -> Image.Image:
    """A small input is enlarged without smoothing, which would flatter it."""
    method = Image.Resampling.NEAREST if max(picture.size) < _SIDE else Image.Resampling.BOX
    scale = _SIDE / max(picture.size)
    return picture.resize(
        (max(1, round(picture.width * scale)), max(1, round(picture.height * scale))), method
    )


def save_sheet(sections: Mapping[str, Sequence[Tile]], cache: Path) -> Path:
    """Under the first name that is free, or that holds an earlier sheet."""
    font = plain_font(12)
    step = _SIDE + _LINE + _GAP
    heights = {title: _LINE + step * -(-len(tiles) // COLUMNS) for title, tiles in sections.items()}
    sheet = Image.new("RGB", (_GAP + COLUMNS * (_SIDE + _GAP), _GAP + sum(heights.values())), "#dde1e6")
    draw, top = ImageDraw.Draw(sheet), _GAP
    for title, tiles in sections.items():
        draw.text((_GAP, top), title, "black", font)
        for at, (picture, label) in enumerate(tiles):
            x, y = _GAP + at % COLUMNS * (_SIDE + _GAP), top + _LINE + at // COLUMNS * step
            sheet.paste(picture, (x, y + _SIDE - picture.height))
            draw.text((x, y + _SIDE + 2), _fitted(label, font), "black", font)
        top += heights[title]
    whole = cache.resolve()
    names = (f"{whole.stem}.inputs{f'-{number}' * (number > 1)}.png" for number in count(1))
    path = next(path for path in map(whole.with_name, names) if _is_free(path))
    mark = PngImagePlugin.PngInfo()
    mark.add_text(*_MARK)
    with replacing(path) as temporary:
        sheet.save(temporary, pnginfo=mark)
    return path


def _fitted(label: str, font: ImageFont.FreeTypeFont) -> str:
    text = " ".join(label.encode(errors="replace").decode().split())[:40]
    while font.getlength(text) > _SIDE:
        text = text[:-2] + "…"
    return text


def _is_free(path: Path) -> bool:
    if path.is_symlink():
        return False
    if path.is_file():
        with suppress(OSError, SyntaxError, ValueError), PngImagePlugin.PngImageFile(path) as image:
            return bool(image.info.get(_MARK[0]) == _MARK[1])
    return not path.exists()
