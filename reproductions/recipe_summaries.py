"""The one-line results that `handful list recipes` shows."""

from handful.research.recipes.listing import list_shipped_recipes
from handful.research.recipes.loading import load_recipe
from handful.research.recipes.recipe import Recipe
from handful.utils.storage import read_manifest
from reproductions.result_store import RESULT_FORMAT, RESULT_VERSION

_STANDARD_OPTIONS = {"--method", "--ways", "--shots", "--queries", "--episodes", "--unlabelled"}


def summarise_recipes(results_directory):
    """Return a result line by name for the shipped recipes that were run without overrides."""
    scores_by_recipe = {}
    for path in sorted(results_directory.glob("*.json")):
        record = read_manifest(path, RESULT_FORMAT, RESULT_VERSION)
        scores_by_recipe[_serialise_recipe(Recipe.from_values(record["recipe"]))] = record["scores"]
    summaries = {}
    for name in list_shipped_recipes():
        recipe = load_recipe(name)
        for arguments, score in scores_by_recipe.get(_serialise_recipe(recipe), {}).items():
            if summary := _format_summary(recipe, arguments, score):
                summaries.setdefault(name, summary)
    return summaries


def _serialise_recipe(recipe):
    return recipe.model_dump_json(exclude={"summary"})


def _format_summary(recipe, arguments, score):
    """Return None unless `score` is on test classes, with the recipe's method, ways and shots."""
    tokens = arguments.split()
    options = dict(zip(tokens[::2], tokens[1::2], strict=False))
    if len(tokens) % 2 or not options.keys() <= _STANDARD_OPTIONS:
        return None
    metrics = score["metrics"]
    if "squared_error" in metrics:
        error = metrics.get("error_of_the_rest", metrics["squared_error"])
        suffix = f", excluding {metrics['diverged']} diverged task" if "diverged" in metrics else ""
        return f"squared error {error:.2f}, {options['--shots']}-shot{suffix}"
    if recipe.traits.from_attributes:
        return f"{score['accuracy']:.1%}, zero-shot"
    transductive = str(recipe.classifier.options.get("transductive")).lower()
    if options.get("--method") not in (None, f"{recipe.method.name}:transductive={transductive}"):
        return None
    ways = recipe.train.ways if recipe.traits.fixed_ways else 5
    shots = recipe.novel.shots or recipe.validation.shots or recipe.train.shots
    if int(options.get("--ways", 5)) != ways or int(options.get("--shots", 1)) != shots:
        return None
    suffix = ", one query per class" if options.get("--queries") == "1" else ""
    return f"{score['accuracy']:.1%}, {ways}-way {shots}-shot{suffix}"
