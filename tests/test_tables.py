from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from vmfl.data.devices import read_devices
from vmfl.data.sources import load
from vmfl.utils.errors import VmflError

DEVICES = "client,speed,dropout\n007,0.5,0.001\n7,1.125,0\nZoë,2,1\n"
SAMPLES = "client,age,colour,label\n10,31,red,tea\n9,45.5,green,café\n007,28,red,tea\n7,52,red,café\n"


def write(folder: Path, content: str | bytes, name: str = "table.csv") -> str:
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return str(folder / name)


@pytest.mark.parametrize(
    "text",
    [
        DEVICES,
        "\ufeff" + DEVICES.replace("\n", "\r\n"),
        DEVICES.replace("\n", "\r"),
        DEVICES.rstrip(),
        DEVICES.replace(",", "\t"),
        DEVICES.replace(",", " , "),
        DEVICES.replace(",", ";"),
        DEVICES.replace(",", ";").replace(".", ","),
        "sep=;\n" + DEVICES.replace(",", ";"),
        DEVICES.replace("\n", ",\n"),
        DEVICES.replace("\n", ",\n").replace(",\n", "\n", 1),
        DEVICES.replace("\n", ",\n", 1),
        DEVICES.replace("\n", "\n\n,,\n  \n"),
        DEVICES.replace("0.001", "1e-3").replace("ë", "e\u0308"),
        "Speed\nOur phones, tablets, laptops, and more\n\n" + DEVICES,
        "Phones,,\n" + DEVICES,
        DEVICES.replace(",", " "),
        "# " + DEVICES.replace(",", " "),
        '"client" "speed" "dropout"\n"1" "007" 0.5 0.001\n"2" "7" 1.125 0\n"3" "Zoë" 2 1\n',
        "Speed of our phones\n  " + DEVICES.replace(",", "   ").replace("\n", " \n ").replace("Zoë", '"Zoë"\t'),
        DEVICES.replace(",", " ").replace(".", ","),
        "client,speed,dropout,Speed\n007,0.5,0.001,0.5\n7,1.125,0,1.125\nZoë,2,1,2\n",
        'Dropout,Notes,SPEED,Client\n"0,001","a, b\nc","0,5",007\n0,,"1,125",7\n1,,2,Zoë\n',
        ",client,speed,dropout\n0,007,0.5,0.001\n1,7,1.125,0\n2,Zoë,2,1\n",
    ],
)
def test_files_as_people_save_them_give_the_clean_result(tmp_path, text):
    found = {name: values.tolist() for name, values in read_devices(write(tmp_path, text)).items()}
    assert found == {"client": ["007", "7", "Zoë"], "speed": [0.5, 1.125, 2], "dropout": [0.001, 0, 1]}


def test_one_column_with_decimal_commas(tmp_path):
    assert read_devices(write(tmp_path, "speed\n0,5\n2\n"))["speed"].tolist() == [0.5, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "needs a column named 'speed'"),
        ("client,pace\na,1\n", "needs a column named 'speed', but has client, pace"),
        (",compute,link\n0,51.0,900.0\n1,62.0,800.0\n", "but has compute, link"),
        ("client,top speed\na,1\nb,2\n", "but has client, top speed"),
        ("client pace\na 1\nb 2\n", "but has client, pace"),
        ("client speed\nAnn Lee 1\nb 2\nc 3\n", "row 2: expected 2 cells, found 3"),
        ("a,0.5\nb,0.7\n", "seems to have no header"),
        ('speed,client\n1,"a\n2,b\n\n3,c"\n4,d\n', "row 2: a stray quotation mark .* the next 2"),
        ('client,speed\n"a,1\n"b,2\nc,3\n', "row 2: a stray quotation mark"),
        ('client,speed\na,1\n"b,2\nc,3\n', "row 3: .*stray quotation mark"),
        ("client,speed\n", "no rows"),
        ("speed,Speed\n1,2\n", "two columns are named 'speed'"),
        ("speed,bandwith\n1,2\n", "did you mean 'bandwidth'"),
        ("Title\n\nclient,speed\na,1\n \n\nb,0\n", "row 7: speed must be above 0, not 0"),
        ("client,speed\na,1\nb,\n", "row 3: speed is missing"),
        ("client,speed\na,1\n,2\n", "row 3: client is missing"),
        ("client,speed\na,inf\n", "row 2: speed is 'inf', not a finite number"),
        ("client,speed\na,\uff11\n", "row 2: speed is '\uff11', not a finite number"),
        ("client,speed\na,1\nb,2\na,3\n", r"row 4: repeats row 2 \(client 'a'\)"),
        ("speed,availability\n1,90\n", "row 2: availability must be from 0 to 1"),
        ("client,speed\na,1\nb,0,5\n", "row 3: expected 2 cells, found 3"),
        ("client,speed\na,0,5\n", "row 2: column 3 has a value but no name"),
        ('speed,client\n1,a\n2,"b\n3,c\n', "row 3: a quotation mark is never closed"),
        ('client,speed\na,0.5\nb,"1,250"\n', "row 3: .* thousands separator; write 1250 or 1,2500"),
        ("client;speed\na;0,5\nb;1.250\n", "row 3: .* thousands separator"),
        (DEVICES.encode("cp1252"), "not UTF-8"),
        (DEVICES.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_table_is_refused_with_its_name_and_the_cause(tmp_path, content, message):
    with pytest.raises(VmflError, match=rf"table\.csv.*{message}"):
        read_devices(write(tmp_path, content))


def test_missing_and_broken_files(tmp_path):
    with pytest.raises(VmflError, match=r"none\.csv: cannot be read"):
        read_devices(tmp_path / "none.csv")
    with pytest.raises(VmflError, match=r"bad\.parquet: cannot be read"):
        load(write(tmp_path, "PAR1", "bad.parquet"))


@pytest.mark.parametrize("form", ["csv", "parquet", "frame"])
def test_samples_from_a_table(tmp_path, form):
    data = write(tmp_path, SAMPLES)
    if form != "csv":
        data = pd.read_csv(data, dtype={"client": str, "colour": "category"}).rename(columns=str.title)
    if form == "parquet":
        data.set_index("Client").to_parquet(data := str(tmp_path / "table.parquet"))
    arrays = load(data, test=write(tmp_path, "label,colour,age\ntea,blue,60\n", "test.csv"))
    assert arrays.columns == ("age", "colour=blue", "colour=green", "colour=red")
    assert arrays.x_train.dtype == np.float32
    assert arrays.x_train.tolist() == [[31, 0, 0, 1], [45.5, 0, 1, 0], [28, 0, 0, 1], [52, 0, 0, 1]]
    assert arrays.x_test.tolist() == [[60, 1, 0, 0]]
    assert arrays.classes == ("café", "tea")
    assert (arrays.y_train.tolist(), arrays.y_test.tolist()) == ([1, 0, 1, 0], [1])
    assert (arrays.owner_names, arrays.owners.tolist()) == (("007", "7", "9", "10"), [3, 2, 0, 1])


@pytest.mark.parametrize("regression", [True, None])
def test_named_columns_and_regression(tmp_path, regression):
    path = write(tmp_path, "Site;Größe;Price\nb;1,5;0,25\na;2;10\n")
    arrays = load(path, test=path, label="PRICE", client="site", regression=regression)
    assert (arrays.columns, arrays.x_train.tolist()) == (("größe",), [[1.5], [2]])
    assert (arrays.classes, arrays.y_train.tolist(), arrays.owners.tolist()) == (None, [0.25, 10], [1, 0])


@pytest.mark.parametrize(
    ("labels", "classes"),
    [("10 2 2.0 -1", ("-1", "2", "10")), ("007 7 10", ("007", "7", "10")), ("a A 1 Na", ("1", "A", "Na", "a"))],
)
def test_labels_in_a_table(tmp_path, labels, classes):
    assert load(write(tmp_path, "x,label\n" + "".join(f"0,{label}\n" for label in labels.split()))).classes == classes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,label\n1,a\n,b\n", "row 3: x is missing"),
        ("x,label\n1,a\nn/a,b\n", "row 3: x is 'n/a', which counts as missing"),
        ("x,label\n5%,a\n7%,b\n", "row 2: x is '5%', not a finite number"),
        ("x,label\n1,a\n1e300,b\n", "row 3: .*too large"),
        ("x,label\n1,0\n2,NA\n", "row 3: label is 'NA'"),
        ("x,label\n1,a\n2,\n", "row 3: label is missing"),
        ("x,label\n1,1\n\n2,0.5\n", "row 4: the label is not a whole number"),
        ("x,label\n1,tea\n2,Tea\n", "row 3: label is 'Tea' here and 'tea' before"),
        ("label\na\nb\n", "no feature columns"),
        ("id,label\n" + "".join(f"p{row},a\n" for row in range(30)), "column 'id' has 30 different texts"),
    ],
)
def test_bad_samples_are_refused(tmp_path, text, message):
    with pytest.raises(VmflError, match=rf"table\.csv.*{message}"):
        load(write(tmp_path, text))


def test_tables_must_have_the_columns_asked_for(tmp_path):
    path = write(tmp_path, SAMPLES)
    with pytest.raises(VmflError, match="only one has a column 'colour'"):
        load(path, test=write(tmp_path, "age,label\n1,tea\n", "test.csv"))
    with pytest.raises(VmflError, match="needs a column named 'site'"):
        load(path, client="site")
    with pytest.raises(VmflError, match="data, row 2: x is missing"):
        load(pd.DataFrame({"x": pd.array([1, None], "Int64"), "label": [0, 1]}))


def test_an_index_is_not_a_feature():
    assert load(pd.DataFrame({"id": [5, 6], "x": [1, 2], "label": [0, 1]}).set_index("id")).columns == ("x",)
