"""How the numbers and gaps in a table's cells are written."""

import pandas as pd

from vmfl.data.splits import MISSING_WORDS

TEXT = pd.StringDtype("pyarrow")
NUMBER = r"[-+]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?"
INFINITE = [sign + word for sign in ("", "+", "-") for word in ("inf", "infinity")]
# Among numbers, more words stand for a missing value than among text. These are in lower case.
MISSING_NUMBERS = sorted({*map(str.lower, MISSING_WORDS), *INFINITE, "none", "-", ".", "-nan", "#div/0!"})
