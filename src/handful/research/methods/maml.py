"""MAML and first-order MAML (Finn, Abbeel and Levine, ICML 2017; arXiv:1703.03400).

The initial weights are trained to minimise the query loss after a few gradient steps on the support
set. With real-valued targets, the task is regression with squared error.

Departures from the paper:
- Queries are normalised with the support statistics, unless `transductive` is set.
- The inner loss is a mean over the supports. The reference code's is N times that, so its learning
  rate r corresponds to N * r here.
- The inner loss is class-balanced, which has no effect when class sizes are equal.
- By default the normalisation layers adapt too, and the classifier has torch's initialisation. The
  reference code corresponds to `adapt_norm=False` and, on Omniglot, `classifier_std=1`.
"""

from torch import Tensor, nn

from handful.research.episodes.episode import Support
from handful.research.networks.gradient_based import ExtraLoss, GradientBasedLearner
from handful.research.networks.inner_loop import TaskWeights, expand_to_tasks, take_gradient_step
from handful.utils.errors import require


class Maml(GradientBasedLearner):
    """Differentiates through the inner steps. Positional arguments: see `GradientBasedLearner`.

    Args:
        rate: The inner learning rate.
        steps: Number of inner steps in training. With 0, training is joint pretraining on all
            tasks.
        test_steps: Number of inner steps in evaluation.
        transductive: Normalise queries with their batch statistics, as the published results do.
        adapt_norm: Also adapt the weights and biases of batch normalisation in the inner loop.
        classifier_std: Standard deviation of the classifier's initial weights; 0 uses torch's
            default initialisation.

    Example:
        >>> from handful import Mlp, Schedule, Sinusoids, train
        >>> model = Maml(Mlp(1), (40,), ways=1, rate=0.01)
        >>> train(model, Sinusoids(), Schedule(steps=2)).finished
        True
    """

    second_order = True

    def __init__(
        self,
        backbone: nn.Module,
        shape: tuple[int, ...] | None = None,
        ways: int = 5,
        *,
        rate: float = 0.4,
        steps: int = 1,
        test_steps: int = 3,
        transductive: bool = False,
        adapt_norm: bool = True,
        classifier_std: float = 0.0,
    ) -> None:
        super().__init__(backbone, shape, ways, transductive)
        require(rate > 0, f"rate must be positive, got {rate}.")
        require(steps >= 0, f"steps must not be negative, got {steps}.")
        require(test_steps >= 0, f"test_steps must not be negative, got {test_steps}.")
        require(classifier_std >= 0, f"classifier_std must not be negative, got {classifier_std}.")
        self.rate = rate
        self.steps = steps
        self.test_steps = test_steps
        self.unadapted_names = set() if adapt_norm else _find_batch_norm_parameter_names(self)
        if classifier_std and isinstance(self.classifier, nn.Linear):
            nn.init.normal_(self.classifier.weight, std=classifier_std)
            nn.init.zeros_(self.classifier.bias)

    def get_initial_weights(self) -> dict[str, Tensor]:
        weights = super().get_initial_weights()
        return {
            name: parameter
            for name, parameter in weights.items()
            if name not in self.unadapted_names
        }

    def adapt_weights(self, support: Support, extra_loss: ExtraLoss | None = None) -> TaskWeights:
        compute_losses = self.build_support_loss(support, extra_loss)
        weights = expand_to_tasks(self.get_initial_weights(), len(support.x))
        for _ in range(self.steps if self.training else self.test_steps):
            weights = take_gradient_step(compute_losses, weights, self.rate, self.second_order)
        return weights


class FirstOrderMaml(Maml):
    """MAML with the inner gradients treated as constants.

    Example:
        >>> from handful import Mlp, Schedule, Sinusoids, train
        >>> model = FirstOrderMaml(Mlp(1), (40,), ways=1, rate=0.01, steps=3)
        >>> train(model, Sinusoids(), Schedule(steps=2)).finished
        True
    """

    second_order = False


def _find_batch_norm_parameter_names(network: nn.Module) -> set[str]:
    return {
        name
        for prefix, layer in network.named_modules()
        if isinstance(layer, nn.modules.batchnorm._BatchNorm)
        for name, _ in layer.named_parameters(prefix)
    }
