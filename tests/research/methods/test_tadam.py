import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from research_helpers import compute_logits, make_pattern_images
from safetensors.torch import load_file

from benchmarks.speed.baseline_loops import use_reference_layers
from handful import Conv4, EpisodeSampler, ResNet12, Run, Schedule, Support, Tadam, train
from handful.research.episodes.augment import CoTraining, compute_auxiliary_probability
from handful.research.episodes.sampler import RowSampler
from handful.research.networks import modulated_norm
from handful.research.recipes.loading import load_recipe
from handful.utils.errors import SettingError

SAMPLER = EpisodeSampler(make_pattern_images(), ways=3, shots=2, queries=2)


def create_model(**options):
    torch.manual_seed(0)
    return Tadam(ResNet12(1, width=2), (16,), 10, **options).double().eval()


@pytest.fixture
def episode():
    return SAMPLER.sample(range(2)).map_inputs(torch.Tensor.double)


def test_conditioning_starts_as_identity_with_nonzero_multiplier_gradients(episode):
    models = create_model(), create_model(conditioning=False)
    torch.testing.assert_close(
        *(compute_logits(model, episode.support, episode.queries) for model in models)
    )
    models[0].train().loss(episode)["main"].backward()
    assert models[0].conditioner.multipliers.grad.shape == (12, 2)
    assert models[0].conditioner.multipliers.grad.all()


def test_query_embeddings_depend_on_supports_but_not_their_order(episode):
    model, support = create_model(), episode.support
    model.conditioner.multipliers.detach().fill_(0.5)

    def embed_queries(x, y):
        return model.embed_images(episode.queries, model.compute_films(Support(x, y, 3)))

    expected, changed = embed_queries(support.x, support.y), support.x.clone()
    torch.testing.assert_close(embed_queries(support.x.flip(1), support.y.flip(1)), expected)
    changed[0, 0] *= 9
    assert not torch.allclose(embed_queries(changed, support.y)[0], expected[0])
    torch.testing.assert_close(embed_queries(changed, support.y)[1], expected[1])


@pytest.mark.parametrize("scale", [1e-6, 1e9])
def test_gradient_matches_limits_for_small_and_large_scale(episode, scale):
    model = create_model(scale=scale, conditioning=False)
    weights, alpha = model.backbone.blocks[0].layers[0][0].weight, model.log_scale.exp()
    logits = compute_logits(model, episode.support, episode.queries)[0, 0]

    def compute_gradient(value):
        return torch.autograd.grad(value, weights, retain_graph=True)[0]

    distance_gradients = torch.stack([compute_gradient(-logit / alpha) for logit in logits])
    for label in range(3):
        negative_gradient = (
            distance_gradients.mean(0) if scale < 1 else distance_gradients[logits.argmax()]
        )
        actual = compute_gradient(F.cross_entropy(logits, torch.tensor(label))) / alpha
        torch.testing.assert_close(
            actual, distance_gradients[label] - negative_gradient, atol=1e-9, rtol=1e-4
        )


def test_scale_is_trainable_only_with_learn_scale_and_multiplies_logits(episode):
    assert create_model(learn_scale=True).log_scale.requires_grad
    assert not create_model().log_scale.requires_grad
    for distance in ("euclidean", "cosine"):
        models = (create_model(scale=scale, distance=distance) for scale in (1, 4))
        unscaled, scaled = (
            compute_logits(model, episode.support, episode.queries) for model in models
        )
        torch.testing.assert_close(4 * unscaled, scaled)


def test_loss_includes_penalty_and_auxiliary_loss(episode):
    unpenalised, penalised = create_model(penalty=0), create_model()
    for model in (unpenalised, penalised):
        model.conditioner.multipliers.detach().fill_(0.5)
    unpenalised_loss = unpenalised.loss(episode)["main"]
    assert (penalised.loss(episode)["main"] - unpenalised_loss).item() == pytest.approx(
        24 * 0.01 * 0.25 / 2
    )
    base = RowSampler(SAMPLER.data).sample(range(8)).map_inputs(torch.Tensor.double)
    auxiliary = F.cross_entropy(unpenalised.classifier(unpenalised.backbone(base.x)), base.y)
    torch.testing.assert_close(
        unpenalised.loss(replace(episode, base=base))["main"], unpenalised_loss + auxiliary
    )


def test_cotraining_probability_decays():
    assert compute_auxiliary_probability(0, 30_000) == 0.9
    assert compute_auxiliary_probability(29_999, 30_000) == 0.9**20
    source = CoTraining(SAMPLER, RowSampler(SAMPLER.data), steps=4000, batch=4, tasks=2)
    for first_step, expected in [(0, 0.9), (3800, 0.9**20)]:
        batches = source.iter_batches(range(2 * first_step, 2 * first_step + 400), 2)
        fraction = sum(batch.base is not None for batch in batches) / 200
        assert fraction == pytest.approx(expected, abs=0.07)


def test_conditioning_rejects_backbone_without_film():
    with pytest.raises(SettingError, match="resnet12"):
        Tadam(Conv4(), (64,), 10)


@pytest.mark.parametrize(("original", "min_values"), [(False, 0), (True, 0), (True, 10**9)])
def test_fused_layers_match_reference_loss_gradients_and_statistics(
    episode, original, min_values, monkeypatch
):
    monkeypatch.setattr(modulated_norm, "MIN_VALUES", min_values)
    monkeypatch.setattr(modulated_norm, "MIN_MODULATED_VALUES", 0)
    fused = create_model(original=original).train()
    for weights in fused.parameters():
        weights.detach().add_(torch.randn_like(weights) / 5)
    reference = copy.deepcopy(fused)

    def run_backward_pass(model):
        loss = model.loss(episode)["main"]
        loss.backward()
        gradients = {
            name: parameter.grad
            for name, parameter in model.named_parameters()
            if parameter.grad is not None
        }
        return loss, gradients, model.state_dict()

    with use_reference_layers(reference):
        expected = run_backward_pass(reference)
    torch.testing.assert_close(run_backward_pass(fused), expected)


def test_task_embedding_state_dict_keys_are_stable():
    weights = create_model().state_dict()
    assert weights["conditioner.gains.0.project.weight"].shape == (2, 16)
    assert {"conditioner.shifts.11.middle.bias", "conditioner.gains.4.last.weight"} < {*weights}


def test_separate_updates_match_reference_sgd_loop():
    class Float64CoTraining(CoTraining):
        def sample(self, indices):
            episode = super().sample(indices).map_inputs(torch.Tensor.double)
            return replace(
                episode, base=episode.base and episode.base.map_inputs(torch.Tensor.double)
            )

    source = Float64CoTraining(SAMPLER, RowSampler(SAMPLER.data), steps=5, batch=4)
    model = create_model(separate_updates=True, original=True)
    reference = copy.deepcopy(model).train()
    settings = {"learning_rate": 0.1, "weight_decay": 0.05, "clip": 0.5, "precision": "float32"}
    settings |= {"optimiser": "sgd", "clip_each_tensor": True, "weight_decay_on": "matrices"}
    settings |= {"weight_decay_except": ["classifier"]}
    history = train(model, source, Schedule(steps=5, **settings), device="cpu")
    assert list(history.records[0]["loss"]) == ["main", "auxiliary"]

    layer_types = torch.nn.Conv2d | torch.nn.Linear
    decayed = {layer.weight for layer in reference.modules() if isinstance(layer, layer_types)}
    decayed.remove(reference.classifier.weight)

    def apply_update(loss, velocities):
        reference.zero_grad()
        loss.backward()
        for weights in (weights for weights in reference.parameters() if weights.grad is not None):
            gradient = weights.grad / max(1, weights.grad.norm() / 0.5)
            gradient += 0.05 * weights.detach() * (weights in decayed)
            velocities[weights] = 0.9 * velocities.get(weights, 0) + gradient
            weights.detach().sub_(0.1 * velocities[weights])

    main, auxiliary, episodes = {}, {}, list(source.iter_batches(range(5), 1))
    assert 1 < sum(episode.base is not None for episode in episodes) < 5
    for episode in episodes:
        if base := episode.base:
            apply_update(
                F.cross_entropy(reference.classifier(reference.backbone(base.x)), base.y),
                auxiliary,
            )
        apply_update(reference.loss(replace(episode, base=None))["main"], main)
    reference.mark_trained()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_resume_with_separate_updates_is_exact(train, tmp_path):
    changes = {"backbone.width": 2, "train.steps": 4, "cotraining.batch": 4}
    changes |= {"validation.episodes": 2}
    for output, extra in [
        ("uninterrupted", []),
        ("run", ["--stop-after=0s"]),
        ("run", ["--resume"]),
    ]:
        assert train(*extra, recipe="tadam-fc100", changes=changes, output=output).status == 0
    checkpoints = [
        load_file(tmp_path / name / "checkpoint.safetensors") for name in ("uninterrupted", "run")
    ]
    torch.testing.assert_close(*checkpoints, rtol=0, atol=0)
    assert any(key.startswith("optimisers:1/") for key in checkpoints[0])
    assert "auxiliary" in Run.open(tmp_path / "run").read_records()[0]["loss"]


def test_conv4_recipe_does_not_inherit_resnet_optimiser_settings():
    changed = load_recipe("tadam-fc100-conv4").train.model_dump(exclude_defaults=True)
    assert not changed.keys() & {"clip_each_tensor", "weight_decay_on", "weight_decay_except"}
