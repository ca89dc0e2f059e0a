import numpy as np
from zero_shot_helpers import NAME_VECTORS, STAGE_PRIORS, TEXT_VIEW, create_image_features

from handful.core.head import TrainingSet
from handful.zero_shot.matcher import TextMatcher
from handful.zero_shot.text_blend import TextAgreement


def test_class_without_text_adds_no_deficit():
    matcher = TextMatcher.from_vectors(np.stack([NAME_VECTORS[0], np.zeros_like(NAME_VECTORS[0])]))
    indices = np.arange(2)
    training_set = TrainingSet(
        create_image_features(indices, 0), indices, indices, STAGE_PRIORS[-1]
    )
    assert TextAgreement.from_examples(training_set, TEXT_VIEW, matcher).deficit < 0.01
