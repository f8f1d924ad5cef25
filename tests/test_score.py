import io

import pandas as pd
import pytest

from vmfl.scoring import score
from vmfl.utils.errors import VmflError

# Contributions (samples x speed / cost): 007 has 10 and 10, 7 has 20 and none, Zoë has none and 40.
CLIENTS = "client,task,samples,speed,cost\n007,a,10,1,1\n007,b,20,1,2\n7,a,40,0.5,1\nZoë,b,30,2.6666666666666665,2\n"
SELECTIONS = "round,client,task\n1,007,a\n1,7,a\n2,007,a\n3,007,b\n"
# Reference shares are 1/4, 1/4 and 1/2; observed ones 3/4, 1/4 and 0.
INTER = 1 - (1 / 4 * 2 / 3 + 0 + 1 / 2)
# 007 is due halves and has 2/3 and 1/3; 7 is exact; Zoë was never selected. They hold 30, 40 and 30 samples.
INTRA = 0.3 * (1 - (1 / 4 + 1 / 3) / 2) + 0.4


def scored(folder, selections=SELECTIONS, clients=CLIENTS):
    (folder / "selections.csv").write_text(selections, encoding="utf-8")
    (folder / "clients.csv").write_text(clients, encoding="utf-8")
    return score(folder / "selections.csv", str(folder / "clients.csv"))


def assert_expected(result):
    assert (result.fpc_inter, result.fpc_intra, result.fpc_mean) == pytest.approx((INTER, INTRA, (INTER + INTRA) / 2))


def test_a_case_worked_out_by_hand(tmp_path):
    result = scored(tmp_path)
    assert_expected(result)
    assert result.furthest.to_dict("list") == {
        "client": ["007", "Zoë", "7"],
        "selections": [3, 0, 1],
        "observed_share": [0.75, 0, 0.25],
        "reference_share": pytest.approx([0.25, 0.5, 0.25]),
    }


def test_frames_with_integer_ids_match_a_file(tmp_path):
    selections, clients = (text.replace("007", "1").replace("Zoë", "2") for text in (SELECTIONS, CLIENTS))
    (tmp_path / "clients.csv").write_text(clients)
    frame = pd.read_csv(io.StringIO(selections))
    assert_expected(score(frame.astype({"client": float}), tmp_path / "clients.csv"))
    assert_expected(score(frame, pd.read_csv(io.StringIO(clients))))


def test_extra_columns_and_guarded_ids_of_a_run(tmp_path):
    selections = SELECTIONS.replace("\n", ",dropped,\n").replace("dropped,", "status,loss", 1)
    result = scored(tmp_path, selections.replace("007", "'=x"), CLIENTS.replace("007", "'=x") + "7,b,0,0.5,2\n")
    assert_expected(result)
    assert result.furthest.client[0] == "=x"


def test_files_from_a_spreadsheet(tmp_path):
    clients = "\ufeffOur clients\n\n" + CLIENTS.replace(",", ";").replace(".", ",").replace("speed", "Speed")
    assert_expected(scored(tmp_path, clients=clients))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("4,07,a", "client '07' is not in"),
        ("4,7,c", "task 'c' is not in"),
        ("4,7,b", "no row for client '7' and task 'b'"),
        ("1,7,a", "repeats row 3"),
        (",7,a", "round is missing"),
    ],
)
def test_contradictions_in_the_log(tmp_path, row, message):
    with pytest.raises(VmflError, match=rf"selections\.csv, row 6: .*{message}"):
        scored(tmp_path, selections=SELECTIONS + row)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("7,b,5,0.6,2", "client '7' has speed 0.6, but 0.5 in row 4"),
        ("7,b,5,0.5,3", "task 'b' has cost 3, but 2 in row 3"),
        ("7,a,40,0.5,1", "repeats row 4"),
        ("8,a,-1,1,1", "samples must be 0 or more"),
        ("8,a,1,0,1", "speed must be above 0"),
    ],
)
def test_contradictions_among_the_clients(tmp_path, row, message):
    with pytest.raises(VmflError, match=rf"clients\.csv, row 6: {message}"):
        scored(tmp_path, clients=CLIENTS + row)
