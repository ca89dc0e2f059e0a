"""Reptile (Nichol, Achiam and Schulman, 2018) on Omniglot."""

from reproductions.result_store import RunSpec
from reproductions.studies.paper_protocol import compare_with_paper


def build_omniglot(store, full):
    spec = RunSpec.from_recipe("reptile-omniglot-" + ("full" if full else "random"))
    specs = {(5, 1): spec, (5, 5): spec}
    text = "Omniglot, 1 and 5 shots"
    return compare_with_paper(store, text, specs, (97.68, 99.48), (95.39, 98.9), queries=1)


SECTIONS = (build_omniglot,)
