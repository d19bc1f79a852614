"""Numbers in tables and dots in images are read rightly, or named."""

import numpy as np
import pytest

from raytrain_jobs import InputError
from tests.support import resolved, save_image, write

HEIGHT, WIDTH = 240, 320


@pytest.fixture
def read(tmp_path):
    """Of a folder with the images a and b, and these files."""
    for name in "ab":
        save_image(tmp_path / f"photos/{name}.png", np.full((HEIGHT, WIDTH), ord(name), np.uint8))

    def read(files, **keys):
        for name, content in ({"points.csv": files} if isinstance(files, str) else files).items():
            (save_image if isinstance(content, np.ndarray) else write)(tmp_path / name, content)
        records = resolved("counting", tmp_path, **keys).data.layout.splits["train"]
        return {record.image.stem: record.points.tolist() for record in records}

    return read


@pytest.mark.parametrize("last_note", ["c", 'c"'])
def test_a_stray_quote_is_refused_with_its_line(read, last_note):
    table = f'image,x,y,note\nb.png,1,2,\na.png,105,6,"tall\na.png,15,16,a\na.png,25,26,{last_note}\n'
    with pytest.raises(InputError, match=r"points\.csv, line 3, opens a quote"):
        read(table)
    assert read(table, reading=1) == {"a": [[105, 6]], "b": [[1, 2]]}
    assert len(read(table.replace('"tall', '"tall,\nwith a hat"'))["a"]) == 3


@pytest.mark.parametrize(
    ("table", "sentence"),
    [
        ("image;x;y\nb.png;212;2\na.png;1.024;7", "line 3, has 1.024, which may be thousands or a decimal"),
        ("image,x,y,note\nb.png,212,2,\na.png,1,124,7,", "line 3, has more cells than the header"),
        ("image,x,y,note\nb.png,212,2\na.png,1,024,7", "line 3, has more cells than the header"),
    ],
)
def test_a_thousands_separator_is_not_taken_for_something_else(read, table, sentence):
    with pytest.raises(InputError, match=sentence):
        read(table)
    assert read(table, reading=1)["a"][0][0] < 2


def test_pasted_rows_are_said_and_can_be_dropped(read, caplog):
    table = "image,x,y\na.png,105,6\na.png,7,8\nb.png,9,9\n" * 2
    assert len(read(table)["a"]) == 4
    assert "3 points lie exactly on another (in a.png, b.png), as when rows are pasted twice" in caplog.text
    assert "unless data.repeated_points=drop: points.csv" in caplog.text
    assert read(table, repeated_points="drop") == {"a": [[105, 6], [7, 8]], "b": [[9, 9]]}
    with pytest.raises(InputError, match=r"a\.png is labelled twice, in .*more\.csv and .*points\.csv"):
        read({"more.csv": "image,x,y\na.png,1,1"}, labels="*.csv")


@pytest.mark.parametrize(
    ("columns", "cells", "keys", "point"),
    [
        ("x,y,width,height", "5,6,100,60", {}, [55, 36]),
        ("x,y,width,height", "5,6,100,60", {"reading": 1}, [5, 6]),
        ("x,y,width,height", "5,6,100,60", {"box_origin": "centre"}, [5, 6]),
        ("x,y,w,h", "290,200,50,60", {}, [290, 200]),
        ("x,y,width,height", f"5,6,{WIDTH},{HEIGHT}", {}, [5, 6]),
        ("cx,cy,width,height", "5,6,100,60", {}, [5, 6]),
        ("xmin,xmax,ymin,ymax", "5,105,6,66", {}, [55, 36]),
        ("bbox_x,bbox_y,bbox_width,bbox_height", "5,6,100,60", {}, [55, 36]),
        ("x (%),y (%)", "50,25", {}, [160, 60]),
        ("x,y", "50%,25 %", {}, [160, 60]),
        ("x,y", "0.5,0.25", {"units": "fraction"}, [160, 60]),
    ],
)
def test_boxes_and_shares(read, columns, cells, keys, point):
    assert read(f"image,{columns}\na.png,{cells}\nb.png,{cells}", **keys)["a"] == [point]


def test_boxes_that_fit_either_way_are_said(read, caplog):
    assert read("image,x,y,w,h\na.png,150,100,10,10")["a"] == [[150, 100]]
    assert "may be its corner" in caplog.text and "data.box_origin=corner: points.csv" in caplog.text


def test_what_looks_like_percentages_is_asked_about(read):
    shares = np.random.RandomState(0).randint(0, 400, (24, 2)) / 4
    table = "image,x,y\n" + "".join(f"a.png,{x},{y}\n" for x, y in shares)
    with pytest.raises(InputError, match=r"as percentages do.*points\.csv; set data\.units=percent"):
        read(table)
    assert np.allclose(read(table, units="percent")["a"], shares * [3.2, 2.4])
    assert read(table, units="pixels") == read(table, reading=1) == {"a": shares.tolist()}


def test_a_tables_categories_and_its_faulty_rows(read, tmp_path):
    table = "image,class,x,y\na.png,cat,101,1\na.png,dog,2,2\nb.png,cat,3,3\n"
    assert read(table, categories=["cat"]) == {"a": [[101, 1]], "b": [[3, 3]]}
    for number in range(8):
        save_image(tmp_path / f"photos/{number}.png", np.full((HEIGHT, WIDTH), number, np.uint8))
        table += f"{number}.png,dog,5,5\n"
    assert read(table + "a.png,dog,x,4", skip_faulty=True).keys() == {*"b01234567"}


def test_files_of_points_without_a_header(read):
    assert read({"gt/a.txt": "110 20 130 60 1\n", "gt/b.txt": "4\t4\t8\t8\t1"}) == {"a": [[120, 40]], "b": [[6, 6]]}
    with pytest.raises(InputError, match="is a class or a row's number, and not x"):
        read({"gt/a.txt": "1 150 20\n2 30 40\n3 9 9", "gt/b.txt": "1 7 7"})
    with pytest.raises(InputError, match=r"b\.txt, line 2, has 'x' for y"):
        read({"gt/a.txt": "150,20", "gt/b.txt": "7,7\n8,x"})


def dotted(*boxes, value=255):
    pixels = np.zeros((HEIGHT, WIDTH), np.uint8)
    for x, y, width, height in boxes:
        pixels[y : y + height, x : x + width] = value
    return pixels


def test_dots_of_one_pixel_count_apart_where_they_touch(read):
    files = {"gt/a.png": dotted((1, 1, 1, 1), (9, 9, 2, 1)), "gt/b.png": dotted((5, 5, 1, 1), value=2)}
    assert read(files) == {"a": [[1.5, 1.5], [9.5, 9.5], [10.5, 9.5]], "b": [[5.5, 5.5]]}
    assert read({}, dots="blobs")["a"] == [[1.5, 1.5], [10, 9.5]]
    assert read({}, categories=["value 2"]) == {"a": [], "b": [[5.5, 5.5]]}
    assert len(read({}, dots="values")["b"]) == 2


def test_spots_in_an_odd_place_need_one_glob_and_large_ones_are_said(read, caplog):
    files = {"anna/a_v2.jpg": dotted((8, 8, 4, 4), (40, 40, 4, 4)), "anna/b_v2.jpg": dotted((80, 80, 8, 4))}
    with pytest.raises(InputError, match="has no layout"):
        read(files)
    assert read({}, labels="anna/*") == {"a": [[10, 10], [42, 42]], "b": [[84, 82]]}
    assert "may be dots that touch: b_v2.jpg" in caplog.text


def test_masks_and_painted_photographs_are_no_dot_images(read):
    with pytest.raises(InputError, match="has no layout"):
        read({f"masks/{name}.png": dotted((0, 0, 100, 100), (200, 5, 1, 1), (200, 9, 1, 1)) for name in "ab"})
    noise = np.random.RandomState(0).randint(0, 255, (HEIGHT, WIDTH), np.uint8)
    with pytest.raises(InputError, match=r"a\.png is not blank between its dots"):
        read({"masks/a.png": noise}, labels="masks")
