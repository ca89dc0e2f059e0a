"""Train and evaluate the runs that have no result file, then regenerate the results pages.

Without DATA and RUNS, only regenerate the pages from the existing result files.
"""

import argparse
import logging
from contextlib import suppress
from pathlib import Path

from handful.utils.errors import HandfulError
from handful.utils.storage import write_bytes
from reproductions.pages import STUDIES, get_section_name, render_pages
from reproductions.result_store import RESULTS_DIRECTORY, MissingResultError
from reproductions.runner import ExperimentRunner

SECTION_BUILDERS = {
    f"{page}/{get_section_name(builder)}": builder
    for page, (_, builders) in STUDIES.items()
    for builder in builders
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="the parent directory of the data sets")
    parser.add_argument("runs", type=Path, nargs="?", help="the output directory for the runs")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[*STUDIES, *SECTION_BUILDERS],
        default=STUDIES,
        metavar="PAGE",
        help=f"a page, or one of its sections: {', '.join(SECTION_BUILDERS)}",
    )
    parser.add_argument("--full", action="store_true", help="use the full recipes; needs a GPU")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    if options.data and not options.runs:
        parser.error("DATA requires RUNS")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("handful").setLevel(logging.INFO)
    if options.data:
        runner = ExperimentRunner(RESULTS_DIRECTORY, options.data, options.runs, options.device)
        for name, build_section in SECTION_BUILDERS.items():
            page = name.partition("/")[0]
            if name in options.only or page in options.only:
                with suppress(MissingResultError):  # The section is not defined for this length.
                    build_section(runner, options.full)
    for path, text in render_pages(RESULTS_DIRECTORY).items():
        write_bytes(path, text.encode())


if __name__ == "__main__":
    try:
        main()
    except HandfulError as error:
        raise SystemExit(f"Error: {error}") from error
