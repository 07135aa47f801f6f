"""The columns `part` and `head`: which curve a layer lies on, and the order and names of those curves.

places.py says what the parts are. A table in which no layer has a part keeps its nulls. In any other, every
layer is given one, so that a null never makes a second curve beside the residual stream.
"""

from collections.abc import Mapping, Sequence

import polars as pl

from tunnelprobe.errors import Flag, InputError, suggest
from tunnelprobe.places import ATTENTION, HEAD, MLP, PARTS, RESIDUAL, Place

OTHER = "other"  # layers of no part, in a backbone whose other layers have parts
CURVE_PARTS = (*PARTS, OTHER)  # in the order in which they are shown
PLACE_COLUMNS = ("part", "head")

PART_WORDS = {RESIDUAL: "residual", ATTENTION: "attention", MLP: "mlp", HEAD: "heads", OTHER: "other layers"}

_PART = pl.col("part")
IS_HEAD = _PART.eq_missing(HEAD)
IS_MAIN_CURVE = _PART.is_null() | (_PART == RESIDUAL)

_COUNTED_PARTS = {ATTENTION: "attention outputs", MLP: "mlp outputs", HEAD: "heads"}
_MOST_NAMED = 8  # of each of those


def part_order(column: str = "part") -> pl.Expr:
    """Return the key that sorts a column of parts as they are shown, with the residual stream first."""
    return pl.col(column).cast(pl.String).replace_strict(CURVE_PARTS, range(len(CURVE_PARTS)), default=0)


def names_its_parts(table: pl.DataFrame) -> bool:
    """Say whether a table has our column `part`, and not a variable of that name."""
    if "part" not in table or table.schema["part"].is_nested():
        return False
    return bool(table["part"].cast(pl.String).is_in(CURVE_PARTS).all())


def with_residual_for_null(table: pl.DataFrame) -> pl.DataFrame:
    """Return a table in which a row with no part is residual, if any other row has a part."""
    if not names_its_parts(table) or not table["part"].count():
        return table
    return table.with_columns(_PART.fill_null(RESIDUAL))


def with_curve_parts(layers: pl.DataFrame) -> pl.DataFrame:
    """Return a table of layers with the part of the curve that each lies on.

    A layer with no place has its position in the cache for its `layer_index`. That is a depth only if its
    backbone has nothing but the residual stream, and no residual layer has the same index. Otherwise the
    layer is `OTHER`, unless another row knows it as residual.
    """
    if not layers["part"].count():
        return layers
    layer = pl.col("layer")
    index = pl.col("layer_index")
    is_known_as_residual = _PART.eq_missing(RESIDUAL).any().over("backbone", "layer")
    layers = layers.with_columns(_PART.fill_null(pl.when(is_known_as_residual).then(pl.lit(RESIDUAL))))
    is_unplaced = _PART.is_null() & index.is_not_null()
    shares_its_index = is_unplaced & (layer.n_unique().over("backbone", "layer_index") > 1)
    layers = layers.with_columns((shares_its_index | ~IS_MAIN_CURVE).alias(".is_off_the_curve"))
    is_other = is_unplaced & pl.col(".is_off_the_curve").any().over("backbone")
    part = pl.when(is_other).then(pl.lit(OTHER)).otherwise(_PART.fill_null(RESIDUAL))
    return layers.with_columns(part=part).drop(".is_off_the_curve")


def rows_of_part(layers: pl.DataFrame, part: str | None) -> pl.DataFrame:
    """Return the rows of one part, or all for None. Raise InputError if the table has no such part."""
    if part is None:
        return layers
    wanted = HEAD if part == PART_WORDS[HEAD] else part
    parts = layers["part"].fill_null(RESIDUAL)
    if wanted not in parts:
        hint = suggest(part, [name for name in CURVE_PARTS if name in parts])
        raise InputError(Flag("part"), f" {part} is the part of no layer here. {hint}")
    return layers.filter(parts == wanted)


def place_table(backbone: str, layers: Sequence[str], places: Mapping[str, Place]) -> pl.DataFrame:
    """Return a row for each layer of a cache, with its `layer_index`, the `part` of its curve and `head`."""
    rows: list[tuple[object, ...]] = []
    for position, name in enumerate(layers, start=1):
        place = places.get(name)
        if place is None:
            rows.append((backbone, name, position, None, None))
        else:
            rows.append((backbone, name, place.depth, place.part, place.head))
    schema = {
        "backbone": pl.String,
        "layer": pl.String,
        "layer_index": pl.Int64,
        "part": pl.String,
        "head": pl.Int64,
    }
    return with_curve_parts(pl.DataFrame(rows, schema, orient="row"))


def layers_text(parts: Mapping[str, str | None]) -> str:
    """Return some layers, given with their parts, as a list. Many of one part of a block are only counted."""
    named = dict(parts)
    counts = []
    for part, noun in _COUNTED_PARTS.items():
        names = [name for name in parts if parts[name] == part]
        if len(names) > _MOST_NAMED:
            counts.append(f"{len(names):,} {noun} ({names[0]} to {names[-1]})")
            for name in names:
                del named[name]
    return ", ".join([*named, *counts])
