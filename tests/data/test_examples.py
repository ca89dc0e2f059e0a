import re
import shutil
from pathlib import Path

import pytest
from helpers import create_color_image, save_image, write_classes

from handful.data.discovery import find_images
from handful.data.examples import read_examples, warn_about_duplicate_files
from handful.utils.errors import InputError

VALID_TABLE = "path,label\nred/0.png,rosé\nblue/0.png,蓝\n"
IGNORED_FILES = [".DS_Store", "._a.jpg", "Thumbs.db", "notes.txt", "__MACOSX/a.jpg"]


def create_symlink(path, target):
    try:
        path.symlink_to(target)
    except OSError:
        pytest.skip("this system does not allow links")


def test_hidden_and_system_files_are_ignored_at_any_depth(examples):
    expected = read_examples(examples)
    for directory in (examples, examples / "red", examples / "red" / "deeper"):
        for name in [*IGNORED_FILES, ".ipynb_checkpoints/a.png"]:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(b"junk")
    assert read_examples(examples) == expected
    assert find_images([examples]).images == expected.paths


def test_subdirectories_and_symlinks_belong_to_their_class(examples, tmp_path):
    outside = save_image(create_color_image((0, 0, 0)), tmp_path / "outside" / "x.JPEG")
    save_image(create_color_image((0, 0, 0)), examples / "red" / "2024" / "y.JPG")
    create_symlink(examples / "linked", outside.parent)
    create_symlink(examples / "blue" / "z.jpg", outside)
    create_symlink(examples / "green" / "up", examples)
    create_symlink(examples / "green" / "self", examples / "green" / "self")
    sizes = {name: len(paths) for name, paths in read_examples(examples).group_by_class().items()}
    assert sizes == {"blue": 4, "green": 3, "linked": 1, "red": 4}


def test_overlapping_inputs_list_each_image_once(examples):
    assert len(find_images([examples, examples / "red", examples / "red" / "0.png"]).images) == 9


def test_invalid_layout_error_shows_expected_layout(examples):
    (examples / "empty").mkdir()
    for source, expected_text in [
        (examples, examples / "empty"),
        (examples / "absent", examples / "absent"),
        (examples / "red", "images but no class directories"),
        (examples / "red" / "0.png", "single image"),
    ]:
        with pytest.raises(
            InputError, match=f"(?s){re.escape(str(expected_text))}.*one subdirectory per"
        ):
            read_examples(source)


@pytest.mark.parametrize(
    "text",
    [
        VALID_TABLE,
        "\ufeff" + VALID_TABLE.replace("\n", "\r\n"),
        VALID_TABLE.replace(",", ";"),
        VALID_TABLE.replace(",", "\t"),
        VALID_TABLE.replace("/", "\\"),
        VALID_TABLE.replace("é", "e\u0301"),
        VALID_TABLE + VALID_TABLE,
        VALID_TABLE.replace("é", "é\0"),
        VALID_TABLE + "\ufeff" + VALID_TABLE,
        VALID_TABLE.replace("path,label", "filename,class"),
        VALID_TABLE.replace("path,label", "image,label"),
        VALID_TABLE.replace("path,label", "File Name,class_name"),
        "path,label,image,class,confidence\nred/0.png,rosé,1,bird,high\nblue/0.png,蓝,2,bird,3\n",
        "sep=;\n" + VALID_TABLE.replace(",", ";"),
        'My birds,,\n\n Label ,PATH,note\n,,\nrosé, "red/0.png",a\n\n蓝 ,blue/0.png\n',
    ],
)
def test_label_table_accepts_spreadsheet_dialects(examples, text):
    (examples / "labels.csv").write_bytes(text.encode())
    actual = read_examples(examples / "labels.csv")
    assert actual.labels == ["rosé", "蓝"]
    assert [Path(path) for path in actual.paths] == [
        examples / "red/0.png",
        examples / "blue/0.png",
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (VALID_TABLE.encode("utf-16"), "not UTF-8"),
        (b"red/0.png,a\nblue/0.png,b\n", "no header row"),
        (b"path,label,label\n", "more than one column"),
        (b"path,label\nred/0.png,Smith, John\n", "line 2: more cells"),
        (b"path,label\n,b\nred/9.png,a\n", r"(?s)line 2: .* no path.*line 3: .*9\.png"),
        (b"path,label\nred/0.png,\n", "Fill in its 'label' column"),
        (b"path,class,category\n", "more than one column named 'class' or 'category'"),
        (b"path,label\nred/0.png,a\n", "only the class 'a'"),
    ],
)
def test_invalid_label_table_error_names_cause(examples, content, cause):
    (examples / "labels.csv").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_examples(examples / "labels.csv")


def test_no_break_space_does_not_create_second_class(examples):
    text = "path,label\nred/0.png,a b\nred/1.png,a\u00a0b\nblue/0.png,c\n"
    (examples / "labels.csv").write_bytes(text.encode())
    assert read_examples(examples / "labels.csv").labels == ["a b", "a b", "c"]


def test_duplicate_file_in_two_classes_logs_warning(examples, caplog):
    warn_about_duplicate_files(read_examples(examples).group_by_class())
    assert not caplog.text
    (examples / "blue" / "copy.png").write_bytes((examples / "red" / "1.png").read_bytes())
    warn_about_duplicate_files(read_examples(examples).group_by_class())
    assert re.search(r"copy\.png \(blue\).*1\.png \(red\)", caplog.text)


def test_unlabelled_rows_are_skipped_and_logged(examples, caplog):
    caplog.set_level("INFO")
    text = (
        "path,label\nred/0.png,Red\nred/1.png,\ngone.png,nan\nblue/0.png,Unknown\nred/2.png,red.\n"
    )
    (examples / "labels.csv").write_text(text)
    assert read_examples(examples / "labels.csv", 1).labels == ["Red", "Red"]
    for message in ("3 of the 5 rows", "line 3: no label", "line 4: 'nan' is not a class"):
        assert message in caplog.text


@pytest.mark.parametrize(("on_disk", "in_table"), [("e\u0301", "é"), ("é", "e\u0301")])
def test_table_path_resolves_in_nfc_and_nfd(tmp_path, on_disk, in_table):
    image = save_image(
        create_color_image((0, 0, 0)), tmp_path / f"caf{on_disk}" / f"{on_disk}t{in_table}.png"
    )
    text = f"path,label\ncaf{in_table}\\{in_table}t{in_table}.png,a\n"
    (tmp_path / "labels.csv").write_bytes(text.encode())
    assert image.samefile(*read_examples(tmp_path / "labels.csv", 1).paths)


@pytest.mark.parametrize(
    "splits",
    [
        ("train", "val", "test"),
        ("Training", "Testing"),
        ("seg_train", "seg_test", "seg_pred"),
        ("training_set", "test_set"),
        ("train",),
    ],
)
def test_split_directories_error_suggests_training_split(tmp_path, splits):
    for split in splits:
        write_classes(tmp_path / split, count=1)
    with pytest.raises(InputError, match=f"Pass {re.escape(str(tmp_path / splits[0]))} as"):
        read_examples(tmp_path)


@pytest.mark.parametrize(
    "directories",
    [
        ("train", "bus"),
        ("train",),
        ("train/2023", "train/2024", "bus/2023", "bus/2024"),
        ("freight train/2024", "night train/2024"),
        ("test", "control"),
    ],
)
def test_class_directories_may_have_split_names(tmp_path, directories):
    write_classes(tmp_path, dict.fromkeys(directories, (0, 0, 0)), count=1)
    assert set(read_examples(tmp_path, 1).labels) == {name.split("/")[0] for name in directories}


def test_archive_is_rejected_with_extraction_hint(examples, tmp_path):
    for archive_format in ("zip", "gztar"):
        with pytest.raises(InputError, match="Extract it"):
            read_examples(Path(shutil.make_archive(tmp_path / "packed", archive_format, examples)))
