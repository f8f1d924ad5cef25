"""FedProx's synthetic data (Li et al., 2020, appendix C.1).

Each client labels Gaussian inputs with a linear model of its own. `alpha` spreads the means of the clients' weights,
and `beta` those of their inputs. Both are standard deviations, as in the authors' code.
"""

import numpy as np

from vmfl.data.joining import join
from vmfl.data.splits import Split

CLIENTS, FEATURES, CLASSES = 30, 60, 10
TRAINING_SHARE = 0.9


def generate(name: str) -> dict[str, Split]:
    """From synthetic-ALPHA-BETA, or synthetic-iid, in which all the clients share one model and one mean."""
    random = np.random.RandomState(0)  # NumPy never changes the legacy generator's stream
    sizes = random.lognormal(4, 2, CLIENTS).astype(int) + 50
    deviations = np.arange(1, FEATURES + 1) ** -0.6
    shared = random.normal(size=(FEATURES + 1, CLASSES))  # the last row is the bias
    parts: dict[str, list[tuple[str, Split]]] = {"train": [], "test": []}
    for client, size in enumerate(sizes):
        weights, mean = shared, np.zeros(FEATURES)
        if name != "synthetic-iid":
            alpha, beta = map(float, name.split("-")[1:])
            weights = random.normal(random.normal(0, alpha), 1, shared.shape)
            mean = random.normal(random.normal(0, beta), 1, FEATURES)
        x = random.normal(mean, deviations, (size, FEATURES))
        y = (x @ weights[:-1] + weights[-1]).argmax(1)
        cut = int(TRAINING_SHARE * size)
        parts["train"].append((str(client), Split(name, x[:cut], y[:cut])))
        parts["test"].append((str(client), Split(name, x[cut:], y[cut:])))
    return {split: join(f"{name} ({split})", own) for split, own in parts.items()}
