"""MAML and first-order MAML (Finn, Abbeel and Levine, 2017)."""

from reproductions.result_store import MissingResultError, RunSpec
from reproductions.studies.paper_protocol import compare_with_paper
from reproductions.tables import Section
from reproductions.verdicts import Claim

_SINUSOID_ERROR = 0.35


def _create_five_way_specs(recipe):
    return {(5, shots): RunSpec.from_recipe(recipe) for shots in (1, 5)}


def build_second_order(store, full):
    if not full:
        specs = _create_five_way_specs("maml-omniglot-random")
        return compare_with_paper(store, "Omniglot, 1 and 5 shots", specs, (98.7, 99.9))
    specs = _create_five_way_specs("maml-omniglot-full")
    specs |= {(20, shots): RunSpec.from_recipe("maml-omniglot-full-20way") for shots in (1, 5)}
    text = "Omniglot, 5- and 20-way"
    return compare_with_paper(store, text, specs, (98.7, 99.9, 95.8, 98.9))


def build_first_order(store, full):
    specs = _create_five_way_specs("fomaml-omniglot-full" if full else "fomaml-omniglot")
    text = "First order: Omniglot, 1 and 5 shots"
    return compare_with_paper(store, text, specs, (98.3, 99.2))


def build_sinusoid(store, full):
    if not full:  # The recipe has no shortened variant.
        raise MissingResultError
    spec = RunSpec.from_recipe("maml-sinusoid")
    metrics = store.get_score(spec, shots=5).metrics
    diverged = metrics.get("diverged", 0)
    error = metrics.get("error_of_the_rest", metrics["squared_error"])
    verdict = "Reproduced" if error <= _SINUSOID_ERROR else "A larger error"
    text = (
        f"From 5 points, the mean squared error after ten steps is {metrics['squared_error']:.2g}"
    )
    if diverged:
        verdict = f"Partly: {diverged} task diverged" if error <= _SINUSOID_ERROR else verdict
        text += (
            f", because {diverged} of 1,000 tasks diverged. Over the other tasks it is {error:.2f}"
        )
    measured = f"{error:.2f} in {1000 - diverged} tasks" if diverged else f"{error:.2f}"
    claim = Claim("Sinusoid regression, 5-shot MSE", measured, str(_SINUSOID_ERROR), verdict)
    return Section(f"{text}. The paper's is {_SINUSOID_ERROR}.", [claim])


def build_figures(store, full):
    if not full:
        raise MissingResultError
    names = ("maml-sinusoid", "maml-navigation")
    return Section(
        "\n\n".join(store.embed_figure(name, RunSpec.from_recipe(name)) for name in names)
    )


SECTIONS = (build_second_order, build_first_order, build_sinusoid, build_figures)
