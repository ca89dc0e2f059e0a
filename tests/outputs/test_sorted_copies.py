import errno
import io
import os
import random
import shutil
import sys
import threading
from pathlib import Path

import pytest

from handful.data.copy_manifest import MANIFEST_NAME
from handful.data.discovery import find_images
from handful.data.examples import read_examples
from handful.outputs.sorted_copies import check_copy_destination, sort_copies
from handful.outputs.sorted_directory import assign_directory_names
from handful.utils.errors import InputError, SettingError

CLASSES = ["cat", "dog", "owl"]
ROOT = Path("sorted")
# A crash after one of these calls leaves the same files as a crash before it.
READ_ONLY_CALLS = {
    *("fspath", "getcwd", "getpid", "_path_normpath", "_path_splitroot_ex"),
    *("stat", "lstat", "fstat", "scandir", "readinto", "readable", "fileno", "__enter__"),
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


def write_file(path, content=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content or str(path))
    return str(path)


def sort_images(labels, root=ROOT):
    return sort_copies(list(labels.items()), CLASSES, Path(root))


def read_files(root=ROOT):
    """Return the content of every file under `root`, including temporary files."""
    files = [path for path in Path(root).rglob("*") if path.is_file()]
    return {
        path.relative_to(root).as_posix(): path.read_text()
        for path in files
        if path.name not in (MANIFEST_NAME, ".handful-lock")
    }


def test_relabelled_image_moves_its_copy():
    first, second = write_file("a/1.jpg"), write_file("b/1.jpg")
    assert sort_images({first: None}).format_summary() == "Copied 1 image to sorted."
    sort_images({second: "cat"})
    assert read_files() == {"_unknown/1.jpg": first, "cat/1.jpg": second}
    summary = sort_images({first: "cat", second: "cat"}).format_summary()
    assert summary == "Copied 0 images to sorted; 1 moved to a new label; 1 already present."
    assert read_files() == {"cat/1.jpg": second, "cat/1 (2).jpg": first}
    assert not (ROOT / "_unknown").exists()


def test_directory_names_are_portable_and_unique():
    labels = ["a/b", "a_b", "A_B", "NUL", "绿色", "x" * 300, ".hidden", "_Unknown", "unknown"]
    names = assign_directory_names(labels)
    assert len({name.casefold() for name in names.values()}) == 10
    assert [names[label] for label in ("A_B", "NUL", "绿色", ".hidden", None)] == (
        ["A_B", "_NUL", "绿色", "_hidden", "_unknown"]
    )
    assert len(names["x" * 300]) == 200


def test_existing_directory_name_is_kept_on_case_collision():
    sort_copies([(write_file("1.jpg"), "a")], ["a"], ROOT)
    sort_copies([(write_file("2.jpg"), "A")], ["a", "A"], ROOT)
    assert read_files() == {"a/1.jpg": "1.jpg", "A (2)/2.jpg": "2.jpg"}
    assert read_examples(ROOT, all_rows=True).labels == ["A", "a"]


def test_source_is_identified_through_any_path(monkeypatch):
    sort_images({write_file("photos/1.jpg"): "cat"})
    sort_images({str(Path("photos/1.jpg").resolve()): "dog", "photos/../photos/1.jpg": "dog"})
    assert list(read_files()) == ["dog/1.jpg"]
    Path("photos").rename("renamed")
    sort_images({"renamed/1.jpg": "owl"})
    assert list(read_files()) == ["owl/1.jpg"]
    os.link("renamed/1.jpg", "renamed/2.jpg")
    sort_images({"renamed/2.jpg": "cat"})
    assert list(read_files()) == ["cat/2.jpg"]
    shutil.copytree(".", "../backup")
    monkeypatch.chdir("../backup/renamed")
    sort_images({"2.jpg": "dog"}, "../sorted")
    sort_images({"../sorted/dog/2.jpg": None}, "../sorted")
    assert list(read_files("../sorted")) == ["_unknown/2.jpg"]


def test_identical_sources_get_separate_copies():
    for label in ("cat", "dog"):
        sort_images({write_file("a/1.jpg", "same"): label})
        sort_images({write_file("b/1.jpg", "same"): label})
    assert sorted(read_files()) == ["dog/1 (2).jpg", "dog/1.jpg"]


def test_copy_of_modified_source_is_kept():
    sort_images({write_file("card/1.jpg", "May"): "cat"})
    assert (
        "earlier copy kept"
        in sort_images({write_file("card/1.jpg", "June"): "dog"}).format_summary()
    )
    assert read_files() == {"cat/1.jpg": "May", "dog/1.jpg": "June"}


def test_edited_copy_is_not_moved():
    sort_images({write_file("1.jpg"): "cat"})
    before = (ROOT / "cat/1.jpg").stat()
    write_file(ROOT / "cat/1.jpg", "2.jpg")
    os.utime(ROOT / "cat/1.jpg", ns=(before.st_atime_ns, before.st_mtime_ns))
    sort_images({"1.jpg": "dog"})
    assert read_files() == {"cat/1.jpg": "2.jpg", "dog/1.jpg": "1.jpg"}


def test_user_moved_copy_is_not_moved_again():
    sort_images({write_file("1.jpg"): "cat"})
    (ROOT / "fox").mkdir()
    (ROOT / "cat/1.jpg").rename(ROOT / "fox/mine.jpg")
    for label in ("cat", "dog"):
        assert "1 left where you moved them" in sort_images({"1.jpg": label}).format_summary()
        assert list(read_files()) == ["fox/mine.jpg"]


def test_unrecorded_files_are_not_moved(caplog):
    write_file(ROOT / "cat/1.jpg", write_file("1.jpg"))
    write_file(ROOT / "cat/2.jpg", write_file("2.jpg"))
    before = read_files()
    for _ in range(2):
        result = sort_images({"1.jpg": "cat", "2.jpg": "dog"})
        assert read_files() == before | {"dog/2.jpg": "2.jpg"}
        assert result.misplaced_paths == [str(ROOT / "cat/2.jpg")]
    assert "sort into a new directory" in caplog.text
    sort_images({"1.jpg": "cat", "2.jpg": "cat"})
    assert read_files() == before


def test_source_images_inside_root_are_not_moved():
    sources = [write_file("photos/cat/1.jpg"), write_file("photos/2.jpg")]
    for label in ("dog", "cat", "owl"):
        assert [
            Path(path)
            for path in find_images([Path("photos")], excluded_directory=Path("photos")).images
        ] == [Path(path) for path in sorted(sources)]
        sort_images(dict.fromkeys(sources, label), "photos")
        assert set(read_files("photos")) == {
            "cat/1.jpg",
            "2.jpg",
            f"{label}/1.jpg",
            f"{label}/2.jpg",
        }


def test_corrupt_manifest_entries_are_ignored():
    sort_images({write_file("1.jpg"): "cat"})
    manifest = ROOT / MANIFEST_NAME
    manifest.write_text(
        manifest.read_text().replace("cat/1.jpg", "../1.jpg") + '\n[1]\n{"copy": "ca'
    )
    sort_images({"1.jpg": "dog"})
    assert Path("1.jpg").exists()
    assert sorted(read_files()) == ["cat/1.jpg", "dog/1.jpg"]


def test_newer_manifest_version_is_rejected():
    write_file(ROOT / MANIFEST_NAME, '{"version": 2}')
    write_file("1.jpg")
    with pytest.raises(InputError, match="later release"):
        sort_images({"1.jpg": "dog"})


def test_missing_source_is_reported_and_others_are_copied():
    result = sort_images({"gone.jpg": "cat", write_file("1.jpg"): "cat"})
    assert [error.split(":")[0] for error in result.errors] == ["gone.jpg"]
    assert list(read_files()) == ["cat/1.jpg"]


def test_full_disk_leaves_no_partial_file(monkeypatch):
    def raise_disk_full(source, target):
        target.write_text("part")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shutil, "copyfile", raise_disk_full)
    errors = sort_images({write_file("1.jpg"): "cat", write_file("2.jpg"): "cat"}).errors
    assert errors == ["the remaining copies in sorted: No space left on device"]
    assert read_files() == {}


def test_concurrent_sorts_are_serialized():
    sources = [write_file(f"{index}/1.jpg") for index in range(30)]
    threads = [
        threading.Thread(target=sort_images, args=[dict.fromkeys(sources, c)]) for c in CLASSES
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(read_files().values()) == sorted(sources)
    assert len({relative_path.split("/")[0] for relative_path in read_files()}) == 1


def sort_until_killed(labels, call_count):
    """Sort in a child process that exits without cleanup after `call_count` system calls.

    Return whether the sort finished first.
    """

    def exit_after_call_count(frame, event, function):
        nonlocal call_count
        owner = getattr(function, "__self__", None)
        if event == "c_return" and (owner is sys.modules[os.name] or isinstance(owner, io.IOBase)):
            if function.__name__ not in READ_ONLY_CALLS:
                call_count -= 1
            if call_count < 0:
                os._exit(9)

    if (child := os.fork()) == 0:
        try:
            sys.setprofile(exit_after_call_count)
            sort_images(labels)
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 9)
    return status == 0


needs_fork = pytest.mark.skipif(
    not hasattr(os, "fork"), reason="Simulating a crash requires os.fork"
)


@needs_fork
def test_sort_recovers_from_crash_at_any_system_call():
    relabelled_source, new_source = write_file("a/1.jpg"), write_file("b/1.jpg")
    for call_count in range(1000):
        shutil.rmtree(ROOT, ignore_errors=True)
        sort_images({relabelled_source: "cat"})
        finished = sort_until_killed({relabelled_source: "dog", new_source: "dog"}, call_count)
        visible = [
            content
            for relative_path, content in read_files().items()
            if ".handful" not in relative_path
        ]
        assert sorted(visible) in ([relabelled_source], [relabelled_source, new_source])
        sort_images({relabelled_source: "owl", new_source: "owl"})
        assert read_files() == {"owl/1.jpg": relabelled_source, "owl/1 (2).jpg": new_source}
        if finished:
            break
    assert 15 < call_count < 999


@needs_fork
@pytest.mark.parametrize("seed", range(6))
def test_random_operations_keep_one_copy_and_preserve_user_files(seed):
    rng = random.Random(seed)
    sources = [write_file(f"photos/{index}/IMG_{index % 3}.jpg") for index in range(7)]
    user_files = {}
    user_moved_contents = set()
    for step in range(40):
        managed_paths = sorted(
            p for p in read_files().keys() - user_files.keys() if ".handful" not in p
        )
        copy = rng.choice(managed_paths) if managed_paths else None
        new_path = f"{rng.choice(CLASSES)}/IMG_{rng.randrange(3)}.jpg"
        labels = {s: rng.choice([*CLASSES, None]) for s in rng.sample(sources, 4)}
        match rng.choice(["run", "run", "kill", "kill", "add", "edit", "delete", "move", "new"]):
            case "kill":
                sort_until_killed(labels, rng.randrange(45))
            case "add" if new_path not in read_files():
                write_file(ROOT / new_path, user_files.setdefault(new_path, f"mine {step}"))
            case "edit" if copy:
                write_file(ROOT / copy, user_files.setdefault(copy, f"edited {step}"))
            case "delete" if copy:
                (ROOT / copy).unlink()
            case "move" if copy:
                relative_path = f"{rng.choice(CLASSES)}/moved {step}.jpg"
                (ROOT / relative_path).parent.mkdir(exist_ok=True)
                user_files[relative_path] = (ROOT / copy).rename(ROOT / relative_path).read_text()
                if not copy.startswith(relative_path[:3]):
                    user_moved_contents.add(user_files[relative_path])
            case "new":
                write_file(rng.choice(sources), f"replaced {step}")
            case _:
                before = {content for p, content in read_files().items() if ".handful" not in p}
                assert not sort_images(labels).errors
                current_files = read_files()
                assert before <= set(current_files.values())
                assert not any(".handful" in relative_path for relative_path in current_files)
                managed_contents = [
                    content
                    for relative_path, content in current_files.items()
                    if relative_path not in user_files
                ]
                assert len(managed_contents) == len(set(managed_contents))
                for source, label in labels.items():
                    content, directory = Path(source).read_text(), f"{label or '_unknown'}/"
                    relative_paths = [
                        relative_path
                        for relative_path in current_files
                        if current_files[relative_path] == content
                    ]
                    assert all(
                        p.startswith(directory) for p in relative_paths if p not in user_files
                    )
                    assert content in user_moved_contents or any(
                        p.startswith(directory) for p in relative_paths
                    )
                    assert len(relative_paths) == 1 or content in user_files.values()
        assert user_files.items() <= read_files().items()


def test_discovery_skips_copies_unless_directory_is_input():
    photos, root = Path("photos"), Path("photos/sorted")
    source = write_file(photos / "1.jpg")
    write_file(root / "cat/from before.jpg")
    for label in CLASSES:
        assert find_images([photos], excluded_directory=root).images == [source]
        sort_images({source: label}, root)
    (root / "cat/from before.jpg").unlink()
    assert find_images([photos]).images == [source]
    for input_path in (root, root / "owl"):
        assert find_images([input_path], excluded_directory=root).images == [
            str(root / "owl/1.jpg")
        ]


def test_sorted_directory_yields_only_user_changes_as_examples():
    labels = {
        write_file(f"{index}.jpg"): label for index, label in enumerate([*CLASSES, None, None])
    }
    sort_images(labels)
    with pytest.raises(InputError, match="own predictions"):
        read_examples(ROOT)
    assert read_examples(ROOT, all_rows=True).labels == CLASSES
    (ROOT / "cat/0.jpg").rename(ROOT / "dog/0.jpg")
    (ROOT / "owl/2.jpg").rename(ROOT / "owl/renamed.jpg")
    (ROOT / "_unknown/3.jpg").rename(ROOT / "owl/3.jpg")
    write_file(ROOT / "fox/new.jpg")
    for _ in range(2):
        examples = read_examples(ROOT)
        names = [Path(path).name for path in examples.paths]
        assert (names, examples.labels) == (["0.jpg", "new.jpg", "3.jpg"], ["dog", "fox", "owl"])
        sort_images(labels)
    (ROOT / MANIFEST_NAME).unlink()
    assert set(read_examples(ROOT).labels) == {"dog", "fox", "owl"}


@pytest.mark.parametrize("classes", [CLASSES, None])
@pytest.mark.parametrize(
    ("root", "is_rejected"),
    [
        *[(root, True) for root in ("examples", "examples/cat", "examples/new", "examples/dog/a")],
        *[(root, False) for root in (".", "sorted", "photos", "photos/sorted")],
    ],
)
def test_destination_inside_example_directories_is_rejected(root, is_rejected, classes):
    examples = [write_file(f"examples/{name}/1.jpg") for name in CLASSES] + [
        write_file("photos/1.jpg"),
        "gone",
    ]
    write_file("photos/2.jpg")
    if is_rejected:
        with pytest.raises(SettingError, match="mix with your examples"):
            check_copy_destination(Path(root), examples=examples, classes=classes)
    else:
        check_copy_destination(Path(root), examples=examples, classes=classes)


def test_sorted_directory_is_valid_destination_after_use_as_examples():
    sort_images({write_file("1.jpg"): "cat", write_file("2.jpg"): "dog"})
    check_copy_destination(ROOT, examples=[ROOT / "cat/1.jpg", ROOT / "dog/2.jpg"], classes=CLASSES)
    with pytest.raises(SettingError):
        check_copy_destination(ROOT / "more", examples=[ROOT])


def test_copy_of_read_only_file_keeps_mtime_and_is_writable(monkeypatch):
    source = Path(write_file("a/1.jpg"))
    os.utime(source, (1e9, 1e9))
    source.chmod(0o444)
    # `copystat` is the call that transfers macOS's lock flag.
    monkeypatch.setattr(shutil, "copystat", lambda *_, **__: pytest.fail("flags were copied"))
    sort_images({str(source): "cat"})
    status = (ROOT / "cat/1.jpg").stat()
    assert status.st_mtime == 1e9
    assert status.st_mode & 0o200
