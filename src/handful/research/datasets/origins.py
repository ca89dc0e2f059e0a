"""Download locations and instructions of the public data sets."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class DatasetOrigin:
    """Where to obtain a data set.

    Attributes:
        instructions: Text appended to errors about missing or corrupt data.
        base_url: URL of the directory that contains the archives.
        archives: Published checksums (`algorithm:hex digest`) by archive file name.
    """

    instructions: str
    base_url: str = ""
    archives: Mapping[str, str] = field(default_factory=dict)


_CIFAR = DatasetOrigin(
    "Download it with `handful download cifar100`.",
    "https://www.cs.toronto.edu/~kriz/",
    {"cifar-100-binary.tar.gz": "md5:03b5dce01913d631647c71ecec9e9cb8"},
)
_CUB = DatasetOrigin(
    "Get CUB_200_2011.tgz from https://www.vision.caltech.edu/datasets/cub_200_2011/ and unpack it."
)

ORIGINS = {
    "omniglot": DatasetOrigin(
        "Download it with `handful download omniglot`.",
        "https://raw.githubusercontent.com/brendenlake/omniglot/master/python/",
        {
            "images_background.zip": "md5:68d2efa1b9178cc56df9314c21c6e718",
            "images_evaluation.zip": "md5:6b91aef0f799c5bb55b94e3f2daec811",
        },
    ),
    "cifar100": _CIFAR,
    "cifar-fs": _CIFAR,
    "fc100": _CIFAR,
    "mini-imagenet": DatasetOrigin(
        "Its images are ImageNet's: request the ILSVRC2012 training images at "
        "https://image-net.org, and unpack each class into a directory such as n01532829/. Put "
        "train.csv, val.csv and test.csv from data/miniImagenet in "
        "https://github.com/twitter-research/meta-learning-lstm in their parent directory, and "
        "pass it as `data`. The CSV files then select 600 images of each class."
    ),
    "cub": _CUB,
    "cub100": DatasetOrigin(
        "It is 100 of CUB's species, in directories without the numeric prefix. "
        + _CUB.instructions
    ),
    "awa2": DatasetOrigin("Get AwA2-data.zip from https://cvml.ista.ac.at/AwA2/ and unpack it."),
    "xian": DatasetOrigin(
        "Get xlsa17.zip from https://datasets.d2.mpi-inf.mpg.de/xian/xlsa17.zip, unpack it, and "
        "pass one data set's directory, such as xlsa17/data/AWA2, as `data`."
    ),
}
