"""How the names, numbers and gaps in a table's cells are written."""

import re
import unicodedata

import pandas as pd

from vmfl.data.splits import MISSING_WORDS

TEXT = pd.StringDtype("pyarrow")
NUMBER = r"[-+]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?"
INFINITE = [sign + word for sign in ("", "+", "-") for word in ("inf", "infinity")]
# Among numbers, more words stand for a missing value than among text. These are in lower case.
MISSING_NUMBERS = sorted({*map(str.lower, MISSING_WORDS), *INFINITE, "none", "-", ".", "-nan", "#div/0!"})


def column_key(name: object) -> str:
    """The form in which column names are compared. pandas' name for a column that has none becomes '' again."""
    return re.sub(r"^unnamed: \d+$", "", " ".join(unicodedata.normalize("NFC", str(name)).lower().split()))
