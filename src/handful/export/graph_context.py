"""Records a predictor's forward pass as ONNX nodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType

import onnx

from handful.core.arrays import Tensor, ViewTensors
from handful.core.forward import Cascade, ForwardOutputs, PatchScorer
from handful.encoders.features import ViewWeights
from handful.onnx import recorder
from handful.onnx.assembly import declare_tensor, finish_graph
from handful.onnx.recorder import Graph, Value

# Records in a graph the named views that are not among the existing ones, and returns all views.
type ViewRecorder = Callable[[Graph, ViewWeights, ViewTensors], ViewTensors]

# The fields of `ForwardOutputs` that a graph computes.
OUTPUT_NAMES = ("probabilities", "novelty", "unknown")


@dataclass
class GraphContext:
    """A `ForwardContext` that records each network at most once.

    Attributes:
        views: The views that `graph` already computes.
        record_image: Returns the input image at the size that a patch scorer takes.
    """

    graph: Graph
    views: ViewTensors
    record_views: ViewRecorder
    record_image: Callable[[PatchScorer], Value] | None = None

    @property
    def xp(self) -> ModuleType:
        return recorder

    def get_views(self, names: ViewWeights) -> ViewTensors:
        self.views = self.record_views(self.graph, names, self.views)
        return self.views

    def map_views(self, names: ViewWeights, function: Callable[[ViewTensors], Tensor]) -> Tensor:
        return function(self.get_views(names))

    def get_patch_scores(self, scorer: PatchScorer) -> Tensor:
        assert self.record_image
        return scorer.record_patch_score(self.record_image(scorer))

    def run_cascades(self, cascades: Sequence[Cascade]) -> list[ForwardOutputs]:
        """Record the first stages, and one `If` node whose else branch has all later stages."""
        graph = self.graph
        results, exit_margins = [], {}
        for index, (stage, *_) in enumerate(cascades):
            scores = stage.compute_scores(recorder, self.get_views(stage.view_priors))
            results.append(scores.to_outputs(recorder, stage.novelty_threshold))
            if scores.exit_margin is not None:
                exit_margins[index] = scores.exit_margin
        if not exit_margins:
            return results

        exit_branch, later_branch = Graph(f"{graph.name}/exit"), Graph(f"{graph.name}/continue")
        outer_views = {name: Value(later_branch, view.name) for name, view in self.views.items()}
        later_context = GraphContext(later_branch, outer_views, self.record_views)
        later_results = later_context.run_cascades([cascades[index][1:] for index in exit_margins])
        early_values: list[Value] = []
        final_values: list[Value] = []
        for (index, margin), later in zip(exit_margins.items(), later_results, strict=True):
            exits = Value(later_branch, margin.name).apply("Greater", 0.0)
            for name in OUTPUT_NAMES:
                early_values.append(getattr(results[index], name))
                final_values.append(recorder.where(exits, early_values[-1], getattr(later, name)))
        # OpenVINO accepts only a scalar as the condition.
        all_exit = (
            graph.add_node("Min", *exit_margins.values()).apply("Squeeze").apply("Greater", 0.0)
        )
        values = iter(
            graph.add_multi_output_node(
                len(early_values),
                "If",
                all_exit,
                then_branch=_finish_branch(exit_branch, early_values),
                else_branch=_finish_branch(later_branch, final_values),
            )
        )
        for index in exit_margins:
            results[index] = ForwardOutputs(**{name: next(values) for name in OUTPUT_NAMES})
        return results


def _finish_branch(graph: Graph, values: Sequence[Value]) -> onnx.GraphProto:
    outputs = [
        (value, declare_tensor(f"{graph.name}/output {index}"))
        for index, value in enumerate(values)
    ]
    return finish_graph(graph, [], outputs)
