import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

from handful import Mlp, Navigation
from handful.research.networks.inner_loop import (
    expand_to_tasks,
    flatten_weights,
    get_trainable_weights,
    unflatten_weights,
)
from handful.research.reinforcement import policy_maml
from handful.research.reinforcement.policy_maml import PolicyMaml, PolicySettings
from handful.research.reinforcement.rollouts import (
    GaussianPolicy,
    estimate_advantages,
    sample_trajectories,
)
from handful.research.reinforcement.trust_region import compute_trust_region_step

GOALS = torch.tensor([[0.8, -0.5], [-0.6, 0.7]])


@pytest.fixture
def policy():
    return GaussianPolicy(Mlp(2, width=8), 8)


def sample_initial_trajectories(policy, goals=GOALS, count=5):
    return sample_trajectories(
        policy, expand_to_tasks(get_trainable_weights(policy), len(goals)), goals, count, 0.99
    )


@pytest.mark.filterwarnings("ignore:.*symmetric and normalized")
def test_navigation_passes_gymnasium_checks():
    check_env(Navigation(), skip_render_check=True)


@pytest.fixture
def navigation():
    navigation = Navigation()
    navigation.reset(options={"goal": (0.2, 0)})
    return navigation


def test_step_clips_action(navigation):
    position, reward, arrived, *_ = navigation.step(np.array([5, 0]))
    assert (*position, reward, arrived) == pytest.approx((0.1, 0, -0.1, False))


def test_reaching_goal_terminates_episode(navigation):
    assert [navigation.step(np.array([x, 0]))[2] for x in (0.1, 0.095)] == [False, True]


def test_goal_persists_across_resets(navigation):
    navigation.reset()
    assert navigation.step(np.zeros(2))[1] == pytest.approx(-0.2)


def test_episode_is_truncated_at_horizon(navigation):
    assert [navigation.step(np.zeros(2))[3] for _ in range(100)] == [False] * 99 + [True]


def test_batched_rollouts_match_environment(policy):
    goals = torch.tensor([[0.1, 0.1], [-0.6, 0.7]])  # The first is one full step away.
    trajectories, lengths = sample_initial_trajectories(policy, goals, 8), []
    for task, trajectory in np.ndindex(2, 8):
        environment, rewards = Navigation(), []
        environment.reset(options={"goal": goals[task].tolist()})
        for action in trajectories.actions[task, trajectory].numpy():
            _, reward, arrived, *_ = environment.step(action)
            rewards.append(reward)
            if arrived:
                break
        lengths.append(len(rewards))
        assert trajectories.rewards[task, trajectory].tolist() == pytest.approx(
            rewards + [0] * (100 - len(rewards))
        )
    assert trajectories.running.sum(2).flatten().tolist() == lengths
    assert min(lengths) < 100


def test_advantage_is_credited_to_steps_before_reward(policy):
    trajectories = sample_initial_trajectories(policy, count=30)
    rewards = torch.zeros_like(trajectories.rewards)
    rewards[:, 0, 50] = 1
    advantages = estimate_advantages(trajectories._replace(rewards=rewards), 0.99)
    assert (advantages[:, 0, 50] > advantages[:, 0, 0]).all()
    assert advantages[:, 0, :51].min() > advantages[:, 0, 51:].max()
    assert trajectories.average_over_steps(advantages).tolist() == pytest.approx([0, 0], abs=1e-5)
    assert trajectories.average_over_steps(advantages.square()).tolist() == pytest.approx(
        [1, 1], abs=1e-4
    )


def test_inner_steps_increase_return(policy):
    first, *_, last = PolicyMaml(policy, PolicySettings()).iter_adaptation_rollouts(
        GOALS, 3, 40, 40
    )
    assert (last.returns > first.returns + 10).all()


def test_outer_loss_uses_new_trajectories_of_adapted_policy(policy, monkeypatch):
    calls = []

    def record_rollout(policy, weights, *arguments):
        trajectories = sample_trajectories(policy, weights, *arguments)
        calls.append((weights, trajectories))
        return trajectories

    monkeypatch.setattr(policy_maml, "sample_trajectories", record_rollout)
    model = PolicyMaml(policy, PolicySettings(trust_region=0), shots=3, queries=4)
    loss = model.loss(GOALS)["main"]
    (_, inner_trajectories), (weights, outer_trajectories) = calls
    assert (inner_trajectories.actions.shape[1], outer_trajectories.actions.shape[1]) == (3, 4)
    torch.testing.assert_close(
        weights, model.adapt_weights(get_trainable_weights(policy), [inner_trajectories], 2)
    )
    torch.testing.assert_close(
        loss, model._compute_surrogate_loss(outer_trajectories, weights).mean()
    )


def test_meta_gradient_matches_finite_differences():
    policy = GaussianPolicy(torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Tanh()), 8).double()
    model, template = PolicyMaml(policy, PolicySettings()), get_trainable_weights(policy)
    inner_trajectories, outer_trajectories = model.iter_adaptation_rollouts(GOALS.double(), 1, 2, 2)

    def compute_outer_loss(flat):
        return model._compute_surrogate_loss(
            outer_trajectories,
            model.adapt_weights(unflatten_weights(flat, template), [inner_trajectories], 2),
        )

    assert torch.autograd.gradcheck(
        compute_outer_loss, flatten_weights(template).detach().requires_grad_(), fast_mode=True
    )


def test_trust_region_step_follows_natural_gradient_within_kl_limit():
    curvature = torch.tensor([1.0, 100.0])
    end = compute_trust_region_step(
        lambda w, fraction: (w.sum(), (curvature * w.square()).sum() / 2), torch.zeros(2), 0.01
    )
    assert (end[0] / end[1]).item() == pytest.approx(100, rel=1e-3)
    assert end[0] < 0
    assert 0.006 < (curvature * end.square()).sum() / 2 <= 0.01
