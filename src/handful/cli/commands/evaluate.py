"""`handful evaluate`: score methods on episodes, or a saved model on labelled images."""

import re
from pathlib import Path
from pkgutil import resolve_name

from click import Choice, Context, Parameter, argument, command, option

from handful.cli import arguments as shared
from handful.cli.arguments import PATH, declare_flag
from handful.cli.importing import suspend_garbage_collection
from handful.cli.results import print_comparison, print_results
from handful.pipeline.evaluation import evaluate_model
from handful.serialization.storage import is_model, load_model
from handful.utils.errors import require
from handful.utils.extras import require_research
from handful.utils.hardware import keep_freed_memory

# Resolved by name, because importing it needs the research extra and loads torch.
_EVALUATE_TARGETS = "handful.research.comparison.run_comparison:evaluate_targets"


def _parse_shots(_context: Context, _parameter: Parameter, text: str | None) -> list[int]:
    items = [] if text is None else text.split(",")
    require(
        all(re.fullmatch(r"\s*[+-]?\d+\s*", item) for item in items),
        f"--shots takes integers, as in 5 or 1,5; got '{text}'.",
    )
    return [int(item) for item in items]


@command
@argument("targets", type=PATH, nargs=-1, required=True, metavar="TARGET...")
@option(
    "--data",
    type=PATH,
    metavar="DIR",
    help="A model's labelled test images; a run's data, if it has moved; or that of --dataset.",
)
@option(
    "--dataset",
    metavar="NAME",
    help="Score runs on another data set. `folder` selects all classes in --data.",
)
@option(
    "--method",
    metavar="A,B",
    help="Methods to compare, as in protonet,team:bisim=false. Default: kernel-ridge, or the "
    "run's method, which is also named `own`.",
)
@option("--ways", type=int, help="Classes per episode. Default: 5, or the size of a fixed head.")
@option(
    "--shots",
    metavar="K,K",
    callback=_parse_shots,
    help="Examples per class, as in 5 or 1,5. Default: 1, or the run's fixed shots.",
)
@option("--queries", type=int, help="Query images per class. Default: 15.")
@option("--episodes", default=1000, help="The number of episodes.")
@option(
    "--imbalance",
    type=float,
    help="Sample the queries' classes from a Dirichlet of this concentration, as in 2.",
)
@option(
    "--unlabelled",
    default=0,
    help="Add this many unlabelled images per class, from 60% of each class.",
)
@option("--draw", type=int, help="Always use the same shots: each class's N-th group, from 0.")
@declare_flag("--generalised", help="Classify among a run's base and novel classes together.")
@option("--seed", default=0, help="The random seed of the episodes.")
@option(
    "--split",
    type=Choice(["train", "val", "test"]),
    default="test",
    help="Which of a run's classes to score.",
)
@option("--encoder", metavar="NAME", help="For a directory of classes; as in `classify`.")
@option(
    "--table",
    type=Choice(["markdown", "latex", "csv"]),
    help="Print a table for a paper: a row per method, and a column per number of shots.",
)
@shared.as_json
@declare_flag(
    "--per-episode", help="With --json, add each episode's score, for paired comparisons."
)
@shared.no_cache
@shared.device
@shared.precision
def evaluate(
    targets: tuple[Path, ...],
    data: Path | None,
    dataset: str | None,
    method: str | None,
    ways: int | None,
    shots: list[int],
    queries: int | None,
    episodes: int,
    imbalance: float | None,
    unlabelled: int,
    draw: int | None,
    generalised: bool,
    seed: int,
    split: str,
    encoder: str | None,
    table: str | None,
    as_json: bool,
    per_episode: bool,
    no_cache: bool,
    device: str,
    precision: str,
) -> None:
    """Score methods on the same episodes.

    Results have 95% confidence intervals and paired differences.
    TARGET is a run, a model, a directory of classes, or a file from `embed`.
    Several runs are paired, and those that differ only in seed form one row.
    """
    require(as_json or not per_episode, "--per-episode needs --json.")
    require(not (as_json and table), "Pass --json or --table, not both.")
    if len(targets) == 1 and is_model(targets[0]):
        require(
            data is not None,
            "A model is scored on labelled images: pass their directory as --data.",
        )
        episode_values = (method, ways, shots, queries, imbalance, unlabelled, draw, generalised)
        require(
            not any([*episode_values, per_episode, dataset, table]),
            "A model has its own method and examples, so it takes no options for episodes.",
        )
        model = load_model(targets[0], encoder, device, not no_cache, require_encoder=True)
        print_results([evaluate_model(model, Path(str(data)))], as_json)
        return
    require_research("Evaluating methods on episodes")
    keep_freed_memory()
    with suspend_garbage_collection():
        evaluate_targets = resolve_name(_EVALUATE_TARGETS)
    episode_options = {
        "ways": ways,
        "queries": queries,
        "episodes": episodes,
        "imbalance": imbalance,
        "unlabelled": unlabelled,
        "draw": draw,
        "seed": seed,
    }
    as_table = bool(table or dataset or len(targets) > 1 or len(shots) > 1)
    results = evaluate_targets(
        targets,
        as_table=as_table,
        methods=method.split(",") if method else [None],
        episode_options={
            name: value for name, value in episode_options.items() if value is not None
        },
        data_directory=data,
        split=split,
        generalised=generalised,
        encoder=encoder,
        device=device,
        precision=precision,
        use_cache=not no_cache,
        shots=shots,
        dataset=dataset,
    )
    if as_table:
        print_comparison(results, table, as_json, per_episode)
    else:
        print_results(results, as_json, per_episode)
