"""python -m tools.reproduce [NAME ...]: run those sources' studies, then rebuild docs/reproduction.md."""

import argparse
from pathlib import Path

from tools.reproduce import page, studies

DOCS = Path(__file__).parents[2] / "docs"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = "fairness, report, niid, pfllib, byzfl or a study's preset; none only rebuilds the page"
    parser.add_argument("names", nargs="*", help=names)
    parser.add_argument("--out", type=Path, default=Path("runs/reproduction"), help="sweeps found here are resumed")
    parser.add_argument("--as-is", action="store_true", help="train nothing, and take the runs as far as they are")
    options = parser.parse_args()
    known = {*studies.STUDIES, *(study.paper for study in studies.STUDIES.values())}
    if unknown := set(options.names) - known:
        parser.error(f"unknown: {', '.join(sorted(unknown))}. Choose from {', '.join(sorted(known))}")
    for preset, study in studies.STUDIES.items():
        if {preset, study.paper} & set(options.names):
            folder = options.out / preset
            if not options.as_is:
                studies.run(preset, folder)
            if folder.exists():
                studies.keep(preset, folder, DOCS / "results")
            else:
                print(f"{preset} is left as it was: there is no {folder}")
    page.rebuild(DOCS)


if __name__ == "__main__":
    main()
