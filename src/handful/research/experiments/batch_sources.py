"""Building a recipe's samplers and batch sources for training and validation."""

from dataclasses import dataclass

from handful.research.episodes.augment import (
    CoTraining,
    ShiftAndFlip,
    TaskMixing,
    WithPlainQueries,
)
from handful.research.episodes.episode import BatchSource, Episode, LabelledBatch
from handful.research.episodes.labelled import LabelledSet
from handful.research.episodes.novel import BaseAndNovelSampler, FixedShotSampler, NovelAugmentation
from handful.research.episodes.sampler import EpisodeSampler, RowSampler, check_episode_shape
from handful.research.episodes.semi_supervised import SemiSupervisedSampler, WithUnlabelledTasks
from handful.research.evaluation.evaluate import check_episode_count
from handful.research.recipes.recipe import Recipe
from handful.utils.errors import require


@dataclass(frozen=True)
class EpisodeProtocol:
    """The shape, number and seed of the evaluation episodes.

    Attributes:
        imbalance: The Dirichlet concentration of the queries' class distribution; None is uniform.
        unlabelled: Unlabelled images per class, sampled from the unlabelled 60% of each class.
        draw: If set, the supports are this group of fixed shots in every episode.
    """

    ways: int = 5
    shots: int = 1
    queries: int = 15
    episodes: int = 1000
    imbalance: float | None = None
    seed: int = 0
    unlabelled: int = 0
    draw: int | None = None

    def __post_init__(self) -> None:
        check_episode_shape(self.ways, self.shots, self.queries, self.imbalance, self.seed)
        check_episode_count(self.episodes)
        require(
            not self.unlabelled or self.draw is None,
            f"Unlabelled images (`unlabelled={self.unlabelled}`) cannot be combined with fixed "
            f"shots (`draw={self.draw}`).",
        )

    def build_sampler(
        self, data: LabelledSet, *, seen_in_training: bool = False, labelled_fraction: float = 0.4
    ) -> EpisodeSampler:
        """Build the sampler of these episodes, raising InputError if `data` is too small.

        Args:
            seen_in_training: Training included the fixed shots of these classes.
            labelled_fraction: The labelled fraction of each class, if `unlabelled` is set.
        """
        arguments = (data, self.ways, self.shots, self.queries, self.imbalance, self.seed)
        if self.unlabelled:
            return SemiSupervisedSampler(*arguments, self.unlabelled, labelled_fraction)
        if self.draw is not None:
            return FixedShotSampler(*arguments, self.draw, seen_in_training)
        return EpisodeSampler(*arguments)


def build_training_sampler(
    recipe: Recipe, data: LabelledSet, base_class_count: int
) -> EpisodeSampler:
    """Build the sampler of unaugmented training episodes."""
    train, semi = recipe.train, recipe.semi
    arguments = (data, train.ways, train.shots, train.queries, None, recipe.seed)
    if semi.unlabelled:
        partition = range(semi.partition, semi.partition + 1)
        return SemiSupervisedSampler(*arguments, semi.unlabelled, semi.labelled_share, partition)
    if recipe.novel.shots:
        return BaseAndNovelSampler(*arguments, base_class_count)
    return EpisodeSampler(*arguments)


def build_minibatch_source(
    recipe: Recipe, sampler: EpisodeSampler, base_class_count: int
) -> BatchSource[LabelledBatch]:
    """Build a source of non-episodic minibatches of the base classes' labelled images."""
    data = sampler.get_training_data()
    if recipe.novel.shots:
        data = data.select_rows(data.y < base_class_count)
    return _add_augmentation(recipe, RowSampler(data, recipe.seed))


def build_training_source(
    recipe: Recipe, sampler: EpisodeSampler, base_class_count: int
) -> BatchSource[Episode]:
    """Wrap `sampler` in the recipe's augmentation, task mixing and co-training."""
    seed, novel, mixing = recipe.seed, recipe.novel, recipe.mixing
    source = _add_augmentation(recipe, sampler)
    if novel.shots and (novel.shift or novel.flip):
        source = NovelAugmentation(source, base_class_count, novel.shift, novel.flip, seed)
    if recipe.data.plain_queries:
        source = WithPlainQueries(source, sampler)
    if mixing.enabled:
        source = TaskMixing(source, mixing.start, mixing.on, mixing.off, seed, mixing.queries)
    if recipe.cotraining.enabled:
        train = recipe.train
        minibatches = build_minibatch_source(recipe, sampler, base_class_count)
        source = CoTraining(
            source, minibatches, train.steps, recipe.cotraining.batch, seed, train.tasks
        )
    return source


def add_unlabelled_tasks(
    recipe: Recipe, source: BatchSource[Episode], unlabelled: LabelledSet
) -> BatchSource[Episode]:
    """Return `source` with additional tasks that are sampled from the `unlabelled` classes."""
    train = recipe.train
    sampler = EpisodeSampler(unlabelled, train.ways, train.shots, train.queries, None, recipe.seed)
    return WithUnlabelledTasks(source, _add_augmentation(recipe, sampler))


def build_validation_sampler(recipe: Recipe, data: LabelledSet) -> EpisodeSampler:
    """Build the sampler of validation episodes, which do not depend on the training seed."""
    validation, novel, semi = recipe.validation, recipe.novel, recipe.semi
    protocol = EpisodeProtocol(
        ways=recipe.train.ways if recipe.traits.fixed_ways else validation.ways,
        shots=novel.shots or validation.shots or recipe.train.shots,
        queries=validation.queries or recipe.train.queries,
        unlabelled=(validation.unlabelled or semi.unlabelled) if semi.unlabelled else 0,
        draw=novel.draw if novel.shots else None,
    )
    return protocol.build_sampler(
        data, seen_in_training=bool(novel.shots), labelled_fraction=semi.labelled_share
    )


def _add_augmentation[Batch: (Episode, LabelledBatch)](
    recipe: Recipe, source: BatchSource[Batch]
) -> BatchSource[Batch]:
    if recipe.data.shift or recipe.data.flip:
        return ShiftAndFlip(source, recipe.data.shift, recipe.data.flip, recipe.seed)
    return source
