"""A small dataset with a target of each task, for the tests of `predict` and `export`."""

import numpy as np
import polars as pl
from PIL import Image
from small_extractions import save_image


def make_photos(folder, count=90):
    """A manifest whose targets follow the images' colours, with enough noise that layers differ."""
    rows = []
    for row in range(count):
        save_image(file := folder / f"{'test' if row % 3 == 0 else 'train'}/{row:03}.png", row)
        red, green, blue = np.asarray(Image.open(file)).mean((0, 1))
        rows.append(
            {
                "path": str(file.relative_to(folder)),
                "label": ["=red", "007", "blue"][np.argmax([red, green, blue])],
                "split": file.parent.name,
                "tags": "|".join(["warm"] * int(red > 128) + ["leafy"] * int(green > 128)),
                "light": round(1000 + red + green / 2, 2),
            }
        )
    table = pl.DataFrame(rows)
    table.write_csv(folder / "photos.csv")
    return table.filter(split="test")
