"""Registries that map names to implementations, which are imported only when loaded."""

import pkgutil
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from handful.utils.errors import create_unknown_name_error, require


@dataclass(frozen=True)
class Entry:
    """A registry entry.

    Attributes:
        target: An import path (`module:attribute`) or the registered object. For an encoder, the
            versioned name that saved models store.
        summary: A one-line description, for listings.
        frozen_options: A method's default options on L2-normalized features of a frozen encoder.
        head: The import path of the method's torch-free implementation, if it has one.
    """

    target: Any
    summary: str
    frozen_options: Mapping[str, Any] = field(default_factory=dict)
    head: str | None = None

    def load_head(self) -> Any:
        """Import and return the torch-free head, or None if there is none."""
        return pkgutil.resolve_name(self.head) if self.head else None

    def load(self) -> Any:
        """Return the target, importing it if it is an import path."""
        return pkgutil.resolve_name(self.target) if isinstance(self.target, str) else self.target


class Catalog(dict[str, Entry]):
    """Entries by name. An unknown name raises a `SettingError` that suggests the closest one."""

    def __init__(self, kind: str, entries: Mapping[str, Entry]) -> None:
        super().__init__(entries)
        self.kind = kind

    def __missing__(self, name: str) -> Entry:
        raise create_unknown_name_error(self.kind, name, self)


DEFAULT_METHOD = "kernel-ridge"
ZERO_SHOT_METHOD = "relation-zero-shot"

METHODS = Catalog(
    "method",
    {
        DEFAULT_METHOD: Entry(
            "handful.research.methods.kernel_ridge:KernelRidge",
            "Kernel ridge regression under a fitted metric. Inductive; the default.",
            head="handful.heads.kernel_ridge:KernelRidgeHead",
        ),
        "ridge": Entry(
            "handful.research.methods.ridge:Ridge",
            "Ridge regression on frozen features. Inductive.",
            head="handful.heads.ridge:RidgeHead",
        ),
        "logistic": Entry(
            "handful.research.methods.logistic:Logistic",
            "Logistic regression on frozen features. Inductive.",
        ),
        "simpleshot": Entry(
            "handful.research.methods.simpleshot:SimpleShot",
            "SimpleShot: the nearest class mean of centred features. Inductive.",
        ),
        "bd-cspn": Entry(
            "handful.research.methods.bd_cspn:BdCspn",
            "BD-CSPN: prototypes rectified by the queries. Transductive.",
        ),
        "laplacian-shot": Entry(
            "handful.research.methods.laplacian_shot:LaplacianShot",
            "LaplacianShot: neighbouring queries are drawn to one label. Transductive.",
        ),
        "tim": Entry(
            "handful.research.methods.tim:Tim",
            "Transductive Information Maximisation. Assumes balanced queries.",
        ),
        "pt-map": Entry(
            "handful.research.methods.pt_map:PtMap",
            "PT-MAP: optimal transport to class means. Transductive; assumes balanced queries.",
        ),
        "protonet": Entry(
            "handful.research.methods.protonet:ProtoNet",
            "Prototypical Networks: the nearest class mean. Inductive.",
            {"temperature": 0.08},
        ),
        "team": Entry(
            "handful.research.methods.team:Team",
            "TEAM: a metric solved for each episode, and two-way similarity. Transductive.",
            {"scale": 3.0},
        ),
        "matching": Entry(
            "handful.research.methods.matching:Matching",
            "Matching Networks: attention over the examples, with optional full context.",
            {"scale": 20.0},
        ),
        "siamese": Entry(
            "handful.research.methods.siamese:Siamese",
            "Siamese networks: a learned same-or-different score. Needs training.",
        ),
        "relation": Entry(
            "handful.research.methods.relation:Relation",
            "Relation Net: a learned comparison of feature maps. Needs training.",
        ),
        ZERO_SHOT_METHOD: Entry(
            "handful.research.methods.zero_shot:ZeroShotRelation",
            "Relation Net from class attributes, for classes with no example. Needs training.",
        ),
        "tadam": Entry(
            "handful.research.methods.tadam:Tadam",
            "TADAM: a task-conditioned backbone and a scaled metric. Needs training.",
        ),
        "gcr": Entry(
            "handful.research.methods.gcr:Gcr",
            "Global Class Representations: a trained table of all classes. Needs training.",
        ),
        "maml": Entry(
            "handful.research.methods.maml:Maml",
            "MAML: initial weights that adapt in a few gradient steps. Needs training.",
        ),
        "fomaml": Entry(
            "handful.research.methods.maml:FirstOrderMaml",
            "First-order MAML, which drops the second derivatives. Needs training.",
        ),
        "reptile": Entry(
            "handful.research.methods.reptile:Reptile",
            "Reptile: initial weights pulled towards each task's result. Needs training.",
        ),
        "meta-lstm": Entry(
            "handful.research.methods.meta_lstm:MetaLstm",
            "Meta-Learner LSTM: a learned update rule and initial weights. Needs training.",
        ),
        "mann": Entry(
            "handful.research.methods.mann:Mann",
            "Memory-augmented network: binds images to labels in a memory. Needs training.",
        ),
        "metagan": Entry(
            "handful.research.methods.metagan:MetaGan",
            "MetaGAN: Relation Net or MAML, trained to reject generated fakes. Needs training.",
        ),
        "baseline-plus-plus": Entry(
            "handful.research.methods.baseline_plus_plus:BaselinePlusPlus",
            "Baseline++: a cosine classifier, fitted anew to each task. Inductive.",
            {"scale": 20.0},
        ),
        "meta-baseline": Entry(
            "handful.research.methods.meta_baseline:MetaBaseline",
            "Meta-Baseline: the nearest class mean by cosine, after pretraining. Inductive.",
            {"scale": 25.0},
        ),
        "r2d2": Entry(
            "handful.research.methods.r2d2:R2D2",
            "R2-D2: a backbone trained through ridge regression. Inductive.",
            {"penalty": 0.1, "scale": 14.0},
        ),
        "metaoptnet": Entry(
            "handful.research.methods.metaoptnet:MetaOptNet",
            "MetaOptNet: a backbone trained through a multi-class SVM. Inductive.",
            {"cost": 10.0, "ridge": 0.1, "scale": 10.0, "steps": 50},
        ),
        "feat": Entry(
            "handful.research.methods.feat:Feat",
            "FEAT: class means adapted to each other by self-attention. Needs training.",
        ),
        "frn": Entry(
            "handful.research.methods.frn:Frn",
            "FRN: the class whose feature maps best rebuild the query's. Needs training.",
        ),
        "deepbdc": Entry(
            "handful.research.methods.deepbdc:DeepBdc",
            "Meta DeepBDC: prototypes of distances between channels. Needs training.",
        ),
        "anil": Entry(
            "handful.research.methods.anil:Anil",
            "ANIL: MAML in which only the last layer adapts. Needs training.",
        ),
        "meta-sgd": Entry(
            "handful.research.methods.meta_sgd:MetaSgd",
            "Meta-SGD: MAML with a learned step size for every weight. Needs training.",
        ),
    },
)

BACKBONES = Catalog(
    "backbone",
    {
        "conv4": Entry("handful.research.networks.conv4:Conv4", "Four convolutional blocks."),
        "conv4-maps": Entry(
            "handful.research.networks.conv4:Conv4Maps",
            "Relation Net's Conv4, which gives feature maps.",
        ),
        "conv4-spatial": Entry(
            "handful.research.networks.conv4:Conv4Spatial",
            "The plain Conv4 with its last feature map, for FRN and DeepBDC.",
        ),
        "conv4-strided": Entry(
            "handful.research.networks.conv4:StridedConv4",
            "MAML's Conv4 for Omniglot, without pooling.",
        ),
        "mlp": Entry("handful.research.networks.mlp:Mlp", "A perceptron, for generated tasks."),
        "pixels": Entry(
            "handful.research.networks.mlp:Pixels", "The pixels themselves, as for MANN."
        ),
        "resnet12": Entry(
            "handful.research.networks.resnet12:ResNet12",
            "TADAM's ResNet-12 with FiLM, of any width.",
        ),
        "resnet12-wide": Entry(
            "handful.research.networks.wide_resnet12:WideResNet12",
            "The 640-wide ResNet-12 with DropBlock of MetaOptNet and later papers.",
        ),
        "resnet18": Entry("handful.research.networks.resnet18:ResNet18", "The standard ResNet-18."),
        "timm": Entry(
            "handful.research.networks.timm_backbone:TimmBackbone",
            "Any timm model, pretrained or not.",
        ),
    },
)

FIGURES = Catalog(
    "figure",
    {
        name: Entry(f"handful.research.figures.{name.replace('-', '_')}:draw_figure", summary)
        for name, summary in {
            "learning-curve": "Loss and validation score against steps, for one or more runs.",
            "team-sparsity": "The entries of an oracle metric on a run's features.",
            "relation-spiral": "A spiral that a relation module learns and metrics do not.",
            "relation-pca": "A Relation Net run's embeddings beside its relation features.",
            "tadam-scale": "Accuracy against metric scale, retraining a TADAM run for each.",
            "tadam-film": "A TADAM run's gamma0 and beta0 by layer.",
            "maml-sinusoid": "A sinusoid run's fits and errors, beside pretraining and the oracle.",
            "maml-navigation": "A navigation run's returns and paths, beside pretraining.",
            "mann-appearances": "A MANN run's accuracy by a class's n-th appearance.",
            "metagan-samples": "A MetaGAN run's fakes, beside the supports that they are for.",
            "metagan-boundary": "Decision boundaries in 2-D, learned with and without fakes.",
        }.items()
    },
)

DATASETS = Catalog(
    "data set",
    {
        "omniglot": Entry(
            "handful.research.datasets.definitions:OMNIGLOT",
            "Handwritten characters in Vinyals' split (1028/172/423), with rotations, 28 px.",
        ),
        "omniglot-random": Entry(
            "handful.research.datasets.definitions:OMNIGLOT_RANDOM",
            "Omniglot split by character (1100/100/423), as for MAML, Reptile and Relation Net.",
        ),
        "cifar-fs": Entry(
            "handful.research.datasets.definitions:CIFAR_FS",
            "CIFAR-100 in Bertinetto's split (64/16/20), 32 px.",
        ),
        "fc100": Entry(
            "handful.research.datasets.definitions:FC100",
            "CIFAR-100 split by superclass (60/20/20), 32 px.",
        ),
        "mini-imagenet": Entry(
            "handful.research.datasets.definitions:MINI_IMAGENET",
            "miniImageNet in Ravi's split (64/16/20), 84 px.",
        ),
        "cub": Entry(
            "handful.research.datasets.definitions:CUB",
            "CUB-200-2011 cropped to its boxes (100/50/50), 84 px.",
        ),
        "awa2": Entry(
            "handful.research.datasets.definitions:AWA2",
            "AwA2's images and attributes, in Xian's split (27/13/10).",
        ),
        "cub100": Entry(
            "handful.research.datasets.definitions:CUB100",
            "100 of CUB's bird species (50/25/25), 84 px.",
        ),
        "xian": Entry(
            "handful.research.datasets.definitions:XIAN",
            "Xian et al.'s zero-shot features, attributes and splits.",
        ),
        "sinusoid": Entry(
            "handful.research.datasets.definitions:SINUSOID",
            "Regression of sine waves. Needs no data directory.",
        ),
        "navigation": Entry(
            "handful.research.datasets.definitions:NAVIGATION",
            "Reaching goals in 2-D. Needs no data directory.",
        ),
        "folder": Entry(
            "handful.research.datasets.definitions:FOLDER",
            "Any directory with one subdirectory per class, 84 px.",
        ),
    },
)

ENCODERS = Catalog(
    "encoder",
    {
        "fast": Entry("fast.v2", "MobileNetV3 alone: by far the fastest, and the least accurate."),
        "balanced": Entry("balanced.v2", "MobileNetV3 and DINOv2-S on every image."),
        "default": Entry(
            "default.v2", "A cascade: balanced, then SigLIP 2 on the uncertain images."
        ),
        "accurate": Entry("accurate.v2", "MobileNetV3, DINOv2-S and SigLIP 2 on every image."),
        "siglip2-base": Entry("siglip2-base-patch16-224", "SigLIP 2 base alone."),
        "dinov2-small": Entry(
            "vit_small_patch14_dinov2.lvd142m", "DINOv2-S alone, on the central square."
        ),
        "dinov2-base": Entry(
            "vit_base_patch14_dinov2.lvd142m",
            "DINOv2-B alone, on the central square. A timm name, a weights directory or a run "
            "also works.",
        ),
    },
)

# Functions that `handful.encoders` loads on demand: the graph builders are slow to import, and the
# others need torch.
BACKEND_FUNCTIONS = Catalog(
    "backend function",
    {
        "load-float-model": Entry(
            "handful.encoders.backends.graph_builder:load_float_model",
            "Load a backbone's float32 model.",
        ),
        "build-onnx-backend": Entry(
            "handful.encoders.backends.graph_builder:build_backend",
            "Build, quantize and cache the ONNX graph of a float32 model.",
        ),
        "encode-texts": Entry(
            "handful.encoders.text:SIGLIP2_TEXT.encode",
            "Embed texts with SigLIP 2's text tower.",
        ),
        "select-torch-device": Entry(
            "handful.research.episodes.devices:choose_device",
            "Resolve a device name to a torch device.",
        ),
        "load-timm-model": Entry(
            "handful.research.adapters.pretrained:load_pretrained",
            "Load a pretrained backbone as a torch module.",
        ),
        "resolve-run-encoder": Entry(
            "handful.research.adapters.run_network:read_run_encoder",
            "Return the encoder name and the depth scale of a run.",
        ),
        "compute-run-statistics": Entry(
            "handful.research.adapters.run_network:compute_example_statistics",
            "Compute the batch normalization statistics of a run's backbone on examples.",
        ),
        "load-run-backbone": Entry(
            "handful.research.adapters.run_network:load_backbone",
            "Load a run's backbone as a float32 model.",
        ),
        "open-run-backend": Entry(
            "handful.research.adapters.run_network:open_backbone",
            "Open a run's backbone as a torch backend.",
        ),
        "open-run-pixels": Entry(
            "handful.research.adapters.run_network:open_pixel_network",
            "Open the backend that outputs a run's normalized input.",
        ),
    },
)


def register(kind: str, name: str, component: Any, summary: str = "") -> None:
    """Register `component` under `name`, so that recipes in this process can use it.

    Args:
        kind: `method`, `backbone` or `dataset`.
        summary: A one-line description, for listings.
    """
    registries = {"method": METHODS, "backbone": BACKBONES, "dataset": DATASETS}
    if kind not in registries:
        raise create_unknown_name_error("kind", kind, registries)
    is_builtin = name in registries[kind] and isinstance(registries[kind][name].target, str)
    require(not is_builtin, f"handful already has a {kind} named '{name}'. Choose another name.")
    registries[kind][name] = Entry(component, summary)


def parse_assignment(text: str) -> tuple[str, Any]:
    """Parse `KEY=VALUE`. The value is parsed as TOML, or is a string if that fails."""
    key, separator, value = (token.strip() for token in text.partition("="))
    require(bool(key and separator), f"Expected KEY=VALUE, such as seed=1, but got '{text}'.")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value


@dataclass(frozen=True)
class MethodChoice:
    """A method name and its options, parsed from `team` or `team:bisim=false:neighbours=5`."""

    text: str
    name: str
    options: Mapping[str, Any]

    @classmethod
    def from_string(cls, text: str) -> "MethodChoice":
        name, *assignments = text.strip().split(":")
        if name not in METHODS:
            raise create_unknown_name_error(METHODS.kind, name, METHODS)
        return cls(text.strip(), name, dict(map(parse_assignment, assignments)))


# In order of precedence: a fit or a saved model gets the first kind that supports it.
PREDICTORS = Catalog(
    "predictor",
    {
        "anomaly-detector": Entry(
            "handful.anomaly.predictors:OneClassPredictor",
            "Anomaly detection from good examples alone.",
        ),
        "defect-classifier": Entry(
            "handful.anomaly.predictors:DefectClassifier",
            "Anomaly detection, fused with a classifier of the defect examples.",
        ),
        "open-set-classifier": Entry(
            "handful.classification.open_set:OpenSetClassifier",
            "A classifier whose negative examples also decide which images are unknown.",
        ),
        "attribute-classifier": Entry(
            "handful.zero_shot.attribute_classifier:AttributeClassifier",
            "Zero-shot classification from a table of class attributes.",
        ),
        "text-classifier": Entry(
            "handful.zero_shot.text_classifier:TextClassifier",
            "Classification from class names, with or without examples.",
        ),
        "cascade-classifier": Entry(
            "handful.classification.cascade:CascadeClassifier",
            "Few-shot classification by a cascade of encoders.",
        ),
    },
)
