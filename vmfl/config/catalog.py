"""Everything that a configuration can choose by name."""

from vmfl.config.loading import presets
from vmfl.config.schema import CHOICES
from vmfl.data.known import KNOWN
from vmfl.engine.fast import ACCELERATIONS
from vmfl.models import MODELS


def choices() -> dict[str, dict[str, str]]:
    """For each kind of choice, its names with a line on each."""
    named = {key: {name: choice.summary() for name, choice in known.items()} for key, (*_, known) in CHOICES.items()}
    return {
        "presets": {name: path.read_text("utf-8").partition("\n")[0].lstrip("# ") for name, path in presets().items()},
        "policies": named["policy"],
        "algorithms": named["algorithm"],
        "aggregators": named["aggregator"],
        "faults": named["faulty"],
        "compression": named["compression"],
        "asynchrony": named["asynchrony"],
        "schedules": named["schedule"],
        "models": {name: factory.__doc__ or "" for name, factory in MODELS.items()},
        "data sets": dict(KNOWN),
        "partitions": named["partition"],
        "server rules": named["server"],
        "speeds": named["speeds"],
        "accelerations": {name: entry.summary for name, entry in ACCELERATIONS.items()},
    }
