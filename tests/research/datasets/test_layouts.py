"""Synthetic data sets in the published layouts, corrupt data, and memory-mapped data."""

import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import create_color_image, save_image, write_classes
from PIL import Image
from research_helpers import are_weights_equal, load_best_weights

from handful.research.datasets import decoding
from handful.research.datasets.dataset_images import CIFAR_RECORD_BYTES
from handful.research.datasets.decoding import decode_classes
from handful.research.datasets.definitions import AWA2, CIFAR_FS, CUB, FOLDER, MINI_IMAGENET
from handful.research.episodes import labelled
from handful.utils.errors import InputError

TWO_STEPS = [
    "--set=train.steps=2",
    "--set=validation.episodes=2",
    "--set=train.ways=3",
    "--set=train.queries=1",
    "--set=backbone.width=4",
]


def list_class_names(dataset):
    return sorted(name for names in dataset.split().values() for name in names)


@pytest.fixture
def cifar(tmp_path):
    """CIFAR-100 binary files in which a pixel's RGB values are (label, row, column)."""
    data_directory = tmp_path / "cifar-100-binary"
    data_directory.mkdir()
    (data_directory / "fine_label_names.txt").write_text(
        "\n".join(list_class_names(CIFAR_FS)) + "\n\n"
    )
    rows, columns = np.indices((32, 32))
    records = [[0, n, *np.stack([0 * rows + n, rows, columns]).ravel()] for n in range(100)]
    np.array(records * 2, np.uint8).tofile(data_directory / "train.bin")
    np.array(records[::-1], np.uint8).tofile(data_directory / "test.bin")
    return data_directory


@pytest.fixture
def mini_imagenet(tmp_path):
    for split_name, names in MINI_IMAGENET.split().items():
        rows = [(f"{name}{number:08}.jpg", name) for name in names for number in range(2)]
        for file, _ in rows:
            save_image(
                create_color_image((90, 90, 90), size=(12, 8)), tmp_path / "mini" / "images" / file
            )
        (tmp_path / "mini" / f"{split_name}.csv").write_text(
            "filename,label\n" + "".join(f"{f},{c}\n" for f, c in rows)
        )
    return tmp_path / "mini"


@pytest.fixture
def cub(tmp_path):
    """A CUB directory of black images with a red bounding box in one corner."""
    data_directory = tmp_path / "CUB_200_2011"
    image = Image.new("RGB", (40, 30))
    image.paste((255, 0, 0), (30, 10, 40, 30))
    files = [f"{name}/{number}.png" for name in list_class_names(CUB) for number in range(2)]
    for file in files:
        save_image(image, data_directory / "images" / file)
    (data_directory / "images.txt").write_text(
        "".join(f"{n} {file}\n" for n, file in enumerate(files, 1))
    )
    (data_directory / "bounding_boxes.txt").write_text(
        "".join(f"{n} 30.0 10.0 15.0 20.0\n" for n in range(400, 0, -1))
    )
    return data_directory


def test_cifar_reader_decodes_binary_records(cifar):
    data = decode_classes(CIFAR_FS.find_class_files(cifar.parent, ["baby"]), CIFAR_FS.preprocessing)
    assert data.x[:, 5, 9].tolist() == [[2, 5, 9]] * 3


def test_unexpected_class_size_logs_warning(cifar, caplog):
    CIFAR_FS.find_class_files(cifar, ["baby"])
    assert "should have 600 images, but 'baby' has 3" in caplog.text


def test_cifar_reader_rejects_truncated_file(cifar):
    (cifar / "test.bin").write_bytes((cifar / "test.bin").read_bytes()[: CIFAR_RECORD_BYTES + 7])
    with pytest.raises(InputError, match=r"(?s)test\.bin is truncated.*handful download cifar100"):
        CIFAR_FS.find_class_files(cifar)


def test_cifar_reader_reports_missing_file(cifar):
    (cifar / "test.bin").unlink()
    with pytest.raises(InputError, match=r"test\.bin is missing"):
        CIFAR_FS.find_class_files(cifar)


def test_mini_imagenet_reader_ignores_unlisted_images(mini_imagenet):
    save_image(create_color_image((0, 0, 0)), mini_imagenet / "images" / "n0153282900009999.jpg")
    assert [len(files) for files in MINI_IMAGENET.find_class_files(mini_imagenet).values()] == [
        2
    ] * 100


def test_mini_imagenet_reader_reports_missing_image(mini_imagenet):
    (mini_imagenet / "images" / "n0153282900000001.jpg").unlink()
    with pytest.raises(InputError, match=r"(?s)n0153282900000001\.jpg.*image-net\.org"):
        MINI_IMAGENET.find_class_files(mini_imagenet)


@pytest.mark.parametrize("parent_directory", [".", "train", "images"])
def test_mini_imagenet_reader_selects_imagenet_files_by_numeric_rank(tmp_path, parent_directory):
    for split_name, names in MINI_IMAGENET.split().items():
        rows = [f"{name}{rank:08}.jpg,{name}" for name in names for rank in (1, 3)]
        (tmp_path / f"{split_name}.csv").write_text("\n".join(["filename,label", *rows]))
        for name in names:
            (tmp_path / parent_directory / name).mkdir(parents=True)
            for number in (7, 20, 100, 1000):  # By name, the order is 100, 1000, 20, 7.
                (tmp_path / parent_directory / name / f"{name}_{number}.JPEG").touch()
    class_files = MINI_IMAGENET.find_class_files(tmp_path)
    selected_files = [
        [str(path).rpartition("_")[2] for path in paths] for paths in class_files.values()
    ]
    assert selected_files == [["7.JPEG", "100.JPEG"]] * 100

    with (tmp_path / "train.csv").open("a") as table:
        table.write("\nn0153282900000005.jpg,n01532829")
    with pytest.raises(InputError, match=r"n0153282900000005\.jpg, but .* has 4 of"):
        MINI_IMAGENET.find_class_files(tmp_path)


def load_first_class(cub):
    return decode_classes(
        CUB.find_class_files(cub.parent, list_class_names(CUB)[:1]), CUB.preprocessing
    ).x


def test_cub_reader_crops_to_bounding_box(cub):
    assert load_first_class(cub).flatten(0, 2).unique(dim=0).tolist() == [[255, 0, 0]]


def test_changed_bounding_box_invalidates_pixel_cache(cub):
    load_first_class(cub)
    boxes_path = cub / "bounding_boxes.txt"
    boxes_path.write_text(boxes_path.read_text().replace("30.0", "20.0"))
    assert load_first_class(cub)[0, 0, [0, -1], 0].tolist() == [0, 255]


def test_cub_reader_rejects_malformed_bounding_box(cub):
    (cub / "bounding_boxes.txt").write_text("1 2 3\n")
    with pytest.raises(InputError, match="line 1: expected an id and four numbers"):
        load_first_class(cub)


@pytest.mark.parametrize(
    ("recipe", "layout"),
    [("team-cifar-fs", "cifar"), ("protonet-mini-imagenet", "mini_imagenet"), ("team-cub", "cub")],
)
def test_recipe_trains_on_published_layout(handful, request, tmp_path, recipe, layout):
    outcome = handful(
        "train",
        recipe,
        "--data",
        request.getfixturevalue(layout),
        "-o",
        tmp_path / "run",
        *TWO_STEPS,
    )
    assert outcome.status == 0, outcome.err
    assert (
        handful("evaluate", tmp_path / "run", "--queries=1", "--episodes=2").rows[0]["ways"] == "5"
    )


def test_zero_shot_recipe_learns_from_awa2_layout(handful, tiny_encoder, tmp_path):
    data_directory = tmp_path / "Animals_with_Attributes2"
    names = list_class_names(AWA2)[::-1]
    colours = dict(zip(names, np.random.default_rng(0).integers(40, 215, (50, 3)), strict=True))
    write_classes(data_directory / "JPEGImages", colours, count=2)
    (data_directory / "classes.txt").write_text(
        "".join(f"{n:6}\t{name}\n" for n, name in enumerate(names, 1))
    )
    np.savetxt(data_directory / "predicate-matrix-continuous.txt", list(colours.values()), "%7.2f")
    settings = [
        "data.holdout=1",
        "train.steps=150",
        "train.learning_rate=5e-3",
        "method.attribute_hidden=64",
        "method.relation_hidden=64",
    ]
    handful(
        "train",
        "relation-zero-shot-awa2-images",
        "--data",
        tmp_path,
        "-o",
        tmp_path / "run",
        *(f"--set={s}" for s in settings),
    )
    [row] = handful("evaluate", tmp_path / "run").rows
    assert row["ways"] == "10"
    assert float(row["T1"]) > 0.4


def test_corrupt_test_image_is_reported_before_training(handful, mini_imagenet, tmp_path):
    damaged = mini_imagenet / "images" / f"{MINI_IMAGENET.split()['test'][0]}00000000.jpg"
    damaged.write_text("text")
    outcome = handful(
        "train",
        "protonet-mini-imagenet",
        "--data",
        mini_imagenet,
        "-o",
        tmp_path / "run",
        *TWO_STEPS,
    )
    assert outcome.status == 1
    assert damaged.name in outcome.err
    assert "image-net.org" in outcome.err
    assert not (tmp_path / "run").exists()


def test_image_recipe_requires_data_option(handful, tmp_path):
    assert "needs --data" in handful("train", "protonet-mini-imagenet", "-o", tmp_path / "run").err


@pytest.mark.parametrize("recipe", ["team-semi-cifar-fs", "gcr-cifar-fs"])
def test_memory_mapped_data_trains_to_identical_weights(
    train, tmp_path, monkeypatch, cache_root, recipe
):
    train(recipe=recipe, output="memory")
    for module in (decoding, labelled):
        monkeypatch.setattr(module, "MAX_BYTES_IN_MEMORY", 1000)
    assert train(recipe=recipe, output="cached").status == 0
    shutil.rmtree(cache_root / "datasets")
    monkeypatch.setenv("HANDFUL_CACHE_LIMIT_MB", "0")
    assert train(recipe=recipe, output="uncached").status == 0
    assert all(
        are_weights_equal(
            load_best_weights(tmp_path / "memory"), load_best_weights(tmp_path / name)
        )
        for name in ("cached", "uncached")
    )
    assert list((cache_root / "datasets").iterdir()) == []


def test_large_data_is_memory_mapped_and_subsets_share_storage(examples, monkeypatch):
    for module in (decoding, labelled):
        monkeypatch.setattr(module, "MAX_BYTES_IN_MEMORY", 1000)
    from_numpy_spy = Mock(wraps=torch.from_numpy)
    monkeypatch.setattr(torch, "from_numpy", from_numpy_spy)
    data = [
        decode_classes(FOLDER.find_class_files(examples), FOLDER.preprocessing) for _ in range(2)
    ][1]
    assert [type(call.args[0]) for call in from_numpy_spy.call_args_list] == [np.memmap] * 2
    subset = data.select_rows(data.y > 0).select_rows(torch.tensor([4]))
    assert subset.x is data.x
    assert torch.equal(
        subset.gather_inputs(torch.tensor([0])), data.gather_inputs(torch.tensor([7]))
    )
