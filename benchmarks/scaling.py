"""Scaling of `predict`: ten times the images, and Ray against a single process."""

import tempfile
from pathlib import Path

from benchmarks.common import create_parser, print_header, print_row
from benchmarks.speed.timing import format_number, time_process
from handful.utils.hardware import get_core_count

SMALL_COUNT = 5_000
LARGE_COUNT = 50_000
RAY_COUNT = 20_000
DOLLARS_PER_CORE_HOUR = 0.05


def link_images(images, directory):
    """Symlink `images` into one flat `directory`, the worst case for memory, and return it."""
    directory.mkdir()
    for index, image in enumerate(images):
        (directory / f"{index:06}{image.suffix}").symlink_to(image.absolute())
    return directory


def main():
    argument_parser = create_parser(__doc__)
    argument_parser.add_argument(
        "--share", type=float, default=1, help="fraction of the default image counts"
    )
    argument_parser.add_argument("--encoder", default="fast")
    options = argument_parser.parse_args()
    small_count, large_count, ray_count = (
        round(count * options.share) for count in (SMALL_COUNT, LARGE_COUNT, RAY_COUNT)
    )
    classes = sorted(path for path in (options.data / "cifar100").iterdir() if path.is_dir())
    images = [image for directory in classes for image in sorted(directory.iterdir())]
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        (work_directory / "examples").mkdir()
        for directory in classes[:10]:
            link_images(
                sorted(directory.iterdir())[:5], work_directory / "examples" / directory.name
            )
        fit_arguments = (
            "fit",
            work_directory / "examples",
            "-o",
            work_directory / "model",
            "--encoder",
            options.encoder,
        )
        time_process("-m", "handful", *fit_arguments, "--device", "cpu", "--no-cache")
        directories = {
            count: link_images(images[:count], work_directory / str(count))
            for count in (small_count, ray_count, large_count)
        }

        def time_predict(count, *extra_arguments, output="single.csv"):
            predict_arguments = (
                "predict",
                work_directory / "model",
                directories[count],
                "-o",
                work_directory / output,
                *extra_arguments,
            )
            measured = time_process(
                "-m", "handful", *predict_arguments, "--device", "cpu", "--no-cache"
            )
            cells = (format_number(measured.seconds), format_number(count / measured.seconds))
            # Ray uses several processes, and the measured peak is only that of the largest.
            memory = "" if extra_arguments else format_number(measured.megabytes)
            print_row(f"{count:,}", " ".join(("predict", *extra_arguments)), *cells, memory)
            return measured

        print_header("Images", "Command", "Seconds", "Images a second", "Peak MB")
        small = time_predict(small_count)
        large = time_predict(large_count)
        single_process = time_predict(ray_count)
        on_ray = time_predict(ray_count, "--ray", "local", output="ray.csv")
        expected = (work_directory / "single.csv").read_bytes()
        is_identical = (work_directory / "ray.csv").read_bytes() == expected

    print_header("Ratio", "Measured", "Target")
    print_row("Time for ten times the images", f"{large.seconds / small.seconds:.1f}x", "11x")
    print_row(
        "Memory for ten times the images", f"{large.megabytes / small.megabytes:.2f}x", "1.2x"
    )
    print_row(
        "Ray's rate, start-up included", f"{single_process.seconds / on_ray.seconds:.0%}", "80%"
    )
    print(f"\nThe two result files are {'identical' if is_identical else 'different'}.")
    hours = 10**7 / ray_count * on_ray.seconds * get_core_count() / 3600
    print(
        f"Estimate for ten million such images at Ray's rate: {format_number(hours)} core-hours, "
        f"which is {format_number(hours * 60 / 64)} minutes on 64 cores, "
        f"and ${hours * DOLLARS_PER_CORE_HOUR:.2f}."
    )


if __name__ == "__main__":
    main()
