"""Tables in the forms that public data sets come in: compressed, without a header, in parts, with gaps."""

import bz2
import gzip

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image

from vmfl.config.schema import Task
from vmfl.data.sources import load
from vmfl.simulation.cache import Cache
from vmfl.utils.errors import VmflError

FRAME = pd.DataFrame({"age": [31, 45, 28, 52], "size": [0.5, 1.5, 2.0, 0.25], "label": ["a", "b", "a", "b"]})
X, Y = [[31, 0.5], [45, 1.5], [28, 2], [52, 0.25]], [0, 1, 0, 1]
GAPS = "age,colour,label\n10,red,a\n?,blue,b\n20,NA,a\ninf,red,b\n90,,b\n30,blue,b\n40,red,NA\n"


def whole(data, **options):
    """Load with the same rows as the test split, so that none is held out."""
    return load(data, test=data, **options)


def saved(folder, text, name="table.csv"):
    (folder / name).write_text(text)
    return folder / name


def assert_is_the_frame(arrays):
    assert (arrays.x_train.tolist(), arrays.y_train.tolist()) == (X, Y)


@pytest.mark.parametrize(
    ("name", "pack"), [("t.data", bytes), ("t.csv.gz", gzip.compress), ("t.txt.bz2", bz2.compress)]
)
def test_names_of_text_files(tmp_path, name, pack):
    (tmp_path / name).write_bytes(pack(FRAME.to_csv(index=False).encode()))
    assert_is_the_frame(whole(tmp_path / name))


def test_an_archive_that_is_cut_short(tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(FRAME.to_csv().encode())[:-12])
    with pytest.raises(VmflError, match=r"t\.csv\.gz: cannot be read"):
        load(tmp_path / "t.csv.gz")


@pytest.mark.parametrize("separator", [",", ", ", ";", "\t", " ", "   "])
@pytest.mark.parametrize("end", ["\n", "{}\n"])
def test_without_a_header_every_row_is_a_sample(tmp_path, separator, end):
    text = FRAME.to_csv(index=False, header=False).replace(",", separator).replace("\n", end.format(separator))
    path = saved(tmp_path, text)
    assert_is_the_frame(whole(path, label="column3"))
    for label in (None, "31"):
        with pytest.raises(VmflError, match=r"no header row.*column1 to column3"):
            load(path, label=label)


def test_words_alone_without_a_header(tmp_path):
    path = saved(tmp_path, "p,x,s\ne,x,y\ne,b,s\np,x,y\n")
    assert whole(path, label="column1").y_train.tolist() == [1, 0, 0, 1]


def test_columns_that_pandas_numbered_are_a_header(tmp_path):
    path = saved(tmp_path, FRAME.set_axis(range(3), axis=1).to_csv(index=False))
    assert_is_the_frame(whole(path, label="2"))
    with pytest.raises(VmflError, match="but has 0, 1, 2"):
        load(path, label="column3")


def test_rows_above_the_header_are_announced(tmp_path, caplog):
    assert_is_the_frame(whole(saved(tmp_path, "Title\n9,9.5,a\n" + FRAME.to_csv(index=False))))
    assert "row 2: skipped" in caplog.text and "row 1" not in caplog.text


def test_arrow_types(tmp_path):
    frame = FRAME.convert_dtypes(dtype_backend="pyarrow")
    assert_is_the_frame(whole(frame))
    frame.to_parquet(tmp_path / "t.parquet")
    assert_is_the_frame(whole(tmp_path / "t.parquet"))
    kinds = {"size": pa.decimal128(5, 2), "label": pa.dictionary(pa.int8(), pa.string())}
    assert_is_the_frame(whole(frame.astype({name: pd.ArrowDtype(kind) for name, kind in kinds.items()})))
    frame.loc[0, "age"] = None
    assert whole(frame, missing="fill").x_train[:, 0].tolist() == [45, 45, 28, 52]


def test_a_folder_of_parquet_parts(tmp_path):
    FRAME.assign(client=["007", "007", "7", "7"]).to_parquet(tmp_path, partition_cols=["client"])
    (tmp_path / "_SUCCESS").touch()
    arrays = whole(tmp_path)
    assert_is_the_frame(arrays)
    assert (arrays.owner_names, arrays.owners.tolist()) == (("007", "7"), [0, 0, 1, 1])


def test_parquet_files_named_train_and_test_stay_apart(tmp_path):
    for name, rows in {"train-00000": FRAME[:2], "train-00001": FRAME[2:], "test-00000": FRAME[1:2]}.items():
        rows.to_parquet(tmp_path / f"{name}.parquet")
    assert_is_the_frame(load(tmp_path))
    assert load(tmp_path).x_test.tolist() == X[1:2]
    FRAME.drop(columns="age").to_parquet(tmp_path / "train-00002.parquet")
    with pytest.raises(VmflError, match="only one has a column 'age'"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([{"bytes": b"\x89PNG", "path": None}] * 4, "images or other files"),
        ([b"\x89PNG"] * 4, "images or other binary data"),
        ([Image.new("L", (2, 2))] * 4, "images"),
        ([np.zeros(3)] * 4, "lists or arrays"),
        ([f"photos/{number}.JPG" for number in range(4)], "paths of images"),
    ],
)
def test_a_column_of_images_or_paths_is_named(cells, message):
    frame = FRAME.assign(photo=pd.Series(cells, dtype=object))
    with pytest.raises(VmflError, match=f"column 'photo' holds {message}.*ignore_columns"):
        load(frame)
    assert_is_the_frame(whole(frame, ignore=["Photo"]))


def test_ignored_columns_must_exist_and_be_spare():
    with pytest.raises(VmflError, match="ignore_columns lists 'agee', but it has age, size, label"):
        load(FRAME, ignore=["agee"])
    with pytest.raises(VmflError, match="the label or the client"):
        load(FRAME, ignore=["label"])
    assert_is_the_frame(load(FRAME.assign(id=range(4)), test=FRAME, ignore=["id"]))


def test_the_refusal_of_gaps_names_the_settings(tmp_path):
    with pytest.raises(VmflError, match=r"row 3: age is '\?'.*2 in age.*missing: drop.*missing: fill.*ignore_columns"):
        load(saved(tmp_path, GAPS))


def test_dropping(tmp_path, caplog):
    arrays = whole(saved(tmp_path, GAPS), missing="drop")
    assert (arrays.x_train.tolist(), arrays.classes) == ([[10, 0, 1], [30, 1, 0]], ("a", "b"))
    assert "dropped 5 of 7 rows" in caplog.text


@pytest.mark.parametrize("typed", [False, True])
def test_filling_uses_the_training_table_alone(tmp_path, typed, caplog):
    train, test = saved(tmp_path, GAPS), saved(tmp_path, "age,colour,label\n1000,red,a\n,red,b\n", "test.csv")
    if typed:
        train, test = (pd.read_csv(path, na_values="?") for path in (train, test))
    arrays = load(train, test=test, missing="fill")
    assert arrays.columns == ("age", "colour=?", "colour=blue", "colour=red")
    assert arrays.x_train[:, :2].tolist() == [[10, 0], [25, 0], [20, 1], [25, 0], [90, 1], [30, 0]]
    assert arrays.x_test[:, 0].tolist() == [1000, 25]
    assert "dropped 1 of 7 rows" in caplog.text and "2 in age, 2 in colour" in caplog.text


def test_filling_does_not_see_the_held_out_rows():
    values = np.random.default_rng(0).normal(size=50).astype(np.float32)
    values[::5] = np.nan
    arrays = load(pd.DataFrame({"row": range(50), "x": values, "label": [0, 1] * 25}), missing="fill")
    median = np.nanmedian(values[arrays.x_train[:, 0].astype(int)])
    assert median != np.nanmedian(values)
    for x in (arrays.x_train, arrays.x_test):
        assert np.array_equal(x[:, 1], np.nan_to_num(values, nan=median)[x[:, 0].astype(int)])


@pytest.mark.parametrize("missing", [None, "drop", "fill"])
def test_an_empty_column_is_named(missing):
    with pytest.raises(VmflError, match=r"column 'note' has no values.*ignore_columns"):
        load(FRAME.assign(note=np.nan), missing=missing)


def test_tasks_that_differ_in_these_settings_do_not_share_data(tmp_path):
    cache, path = Cache(), str(saved(tmp_path, GAPS))
    settings = [{"missing": "drop"}, {"missing": "fill"}, {"missing": "drop", "ignore_columns": "age"}]
    found = [cache.arrays(Task(data=path, **own)) for own in settings]
    assert [len(arrays.y_train) + len(arrays.y_test) for arrays in found] == [2, 6, 4]
