"""Start-up time, latency and peak memory of `handful label` on 10,000 images.

    python -m benchmarks.labelling_latency DATA

The command runs in a subprocess and receives the requests that its page would send. The images are
copies of the photos in field/clothing, with a few bytes appended so that no two files are equal.
Encoding them all would take minutes. So the first run, without a cache, measures start-up and
latency during encoding; for the second, the cache is filled with the photos' features plus noise.
Peak memory is read from /proc, which requires Linux.
"""

import http.client
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

from benchmarks.common import create_parser
from benchmarks.field_datasets import load_dataset
from handful.encoders.encoding import BatchEncoder, encode_images
from handful.encoders.feature_cache import FeatureCache
from handful.encoders.features import CONTENT_ID_BYTES
from handful.utils.cache import get_directory as get_cache_directory
from handful.utils.storage import compute_file_digest

IMAGE_COUNT = 10_000
LABEL_COUNT = 500
BATCH_SIZE = 12
TIMED_ROUND_COUNT = 8


class PageClient:
    """An HTTP client for the labelling server in `process`."""

    def __init__(self, process):
        self.process = process
        self.url = urlsplit(process.stdout.readline().strip())

    def call_endpoint(self, name, **fields):
        with closing(http.client.HTTPConnection(self.url.netloc)) as connection:
            connection.request("POST", self.url.path + name, json.dumps(fields))
            response = connection.getresponse()
            body = response.read()
        assert response.status == 200, f"{name} returned HTTP {response.status}: {body!r}"
        return json.loads(body)

    def wait_until(self, condition):
        while not condition(state := self.call_endpoint("get_state", keys=[])):
            assert not state["error"], state["error"]
            time.sleep(0.25)

    def fetch_cards(self, count=BATCH_SIZE):
        while (cards := self.call_endpoint("get_next_batch", count=count)["cards"]) is None:
            time.sleep(0.2)
        return cards

    def label_cards(self, cards):
        names = [Path(card["path"]).parent.name for card in cards]
        annotations = [
            {
                "key": card["key"],
                "before": card["annotation"],
                "after": {"kind": "class", "label": name},
            }
            for card, name in zip(cards, names, strict=True)
        ]
        classes = [{"before": None, "after": name} for name in set(names)]
        changes = {"annotations": annotations, "classes": classes}
        self.call_endpoint("apply_changes", changes=changes, keys=[])

    def time_rounds(self, phase):
        """Print the latency from a batch's last label to its save and to updated suggestions."""
        save_seconds = []
        refresh_seconds = []
        cards = self.fetch_cards()
        for _ in range(TIMED_ROUND_COUNT):
            self.label_cards(cards[:-1])
            time.sleep(1)
            start_time = time.perf_counter()
            self.label_cards(cards[-1:])
            save_seconds.append(time.perf_counter() - start_time)
            cards = self.fetch_cards()
            refresh_seconds.append(time.perf_counter() - start_time)
        for event, seconds in (
            ("A label is on disk", save_seconds),
            ("New suggestions", refresh_seconds),
        ):
            print(
                f"| {event}, {phase} | {np.median(seconds):.3f} s; at worst {max(seconds):.3f} s |"
            )

    def print_peak_memory(self, phase):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        kilobytes = int(re.search(r"VmHWM:\s+(\d+)", status)[1])
        print(f"| Peak memory, {phase} | {kilobytes * 1024 / 1e6:.0f} MB |", flush=True)


@contextmanager
def start_label_command(directory, model, *options):
    command = [
        sys.executable,
        "-m",
        "handful",
        "label",
        directory / "pool",
        "--model",
        directory / model,
    ]
    command += ["--no-browser", "--device", "cpu", *options]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as process:
        try:
            yield PageClient(process)
        finally:
            process.kill()


def write_image_pool(photos, directory):
    """Write `IMAGE_COUNT` distinct files; return their paths and their rows in `photos`."""
    source_rows = np.arange(IMAGE_COUNT) % len(photos)
    paths = []
    for index, row in enumerate(source_rows):
        paths.append(directory / photos.labels[row] / f"{index}.jpg")
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        paths[-1].write_bytes(Path(photos.names[row]).read_bytes() + str(index).encode())
    return paths, source_rows


def create_warm_cache(directory, encoder, photos, paths, source_rows):
    """Point HANDFUL_CACHE at a new cache with noisy source features for each of `paths`."""
    generator = np.random.default_rng(0)
    passes = []
    for stage in encoder.stages:
        backbones = [encoder.load_backbone(name) for name in stage.backbone_names]
        encoded = encode_images(backbones, photos.names, encoder.depth_scale, use_cache=True)
        passes.append((BatchEncoder(backbones, encoder.depth_scale), np.hstack(encoded.features)))
    shutil.copytree(get_cache_directory("graphs"), directory / "graphs")
    os.environ["HANDFUL_CACHE"] = str(directory)
    digests = [bytes.fromhex(compute_file_digest(path)) for path in paths]
    for batch_encoder, rows in passes:
        noise_std = 0.5 * rows.std(axis=0)
        with closing(FeatureCache(batch_encoder)) as cache:
            for digest, row in zip(digests, source_rows, strict=True):
                noise = generator.standard_normal(len(noise_std), np.float32)
                # Copies of a photo have equal pixels, so use the file digest to keep them distinct.
                content_id = np.frombuffer(digest[:CONTENT_ID_BYTES], np.uint8)
                cache.put(digest, np.concatenate([rows[row] + noise_std * noise, content_id]))


def main():
    argument_parser = create_parser(__doc__)
    argument_parser.add_argument("--encoder", default="default")
    options = argument_parser.parse_args()
    dataset = load_dataset(options.data / "field" / "clothing", options.encoder)
    print(f"| With {IMAGE_COUNT:,} images and `{options.encoder}` | Median |\n|---|---|")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        paths, source_rows = write_image_pool(dataset.images, directory / "pool")

        start_time = time.perf_counter()
        with start_label_command(
            directory, "cold", "--encoder", options.encoder, "--no-cache"
        ) as client:
            client.fetch_cards()
            print(f"| The first images are on show | {time.perf_counter() - start_time:.1f} s |")
            client.time_rounds("while encoding")
            client.print_peak_memory("while encoding")

        create_warm_cache(directory / "cache", dataset.encoder, dataset.images, paths, source_rows)
        with start_label_command(directory, "warm", "--encoder", options.encoder) as client:
            client.wait_until(lambda state: not state["unreadCount"])
            client.label_cards(client.fetch_cards(LABEL_COUNT))
            client.wait_until(lambda _: (directory / "warm" / "model.json").exists())
            client.time_rounds(f"after {LABEL_COUNT} labels")
            client.call_endpoint("start_export", copies=False)
            client.wait_until(lambda state: not state["exportStatus"]["isRunning"])
            client.print_peak_memory("to the end")


if __name__ == "__main__":
    main()
