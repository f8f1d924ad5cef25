"""Time the loading of each data format at two sizes, a hundred times apart. Prints a Markdown table.

Run as `python -m tools.loading [FORMAT]...`. The data is made up, in FEMNIST's shape: each client has 197 training and
23 test images of 28x28. So 3,400 clients are FEMNIST's size, which needs 3 GB of disk.
"""

import argparse
import io
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from vmfl.config.loading import configure, read
from vmfl.simulation.cache import Cache
from vmfl.simulation.population import draw_population, with_clients


class Samples(NamedTuple):
    """One split, client after client."""

    x: np.ndarray  # uint8 [samples, height, width]
    y: np.ndarray
    owners: np.ndarray  # text

    def by_client(self) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        names, firsts = np.unique(self.owners, return_index=True)
        return zip(names.tolist(), np.split(self.x, firsts[1:]), np.split(self.y, firsts[1:]), strict=True)


Splits = dict[str, Samples]
Settings = dict[str, Any]  # of a task


def made_up(clients: int, train: int = 197, test: int = 23, side: int = 28, classes: int = 62) -> Splits:
    random, splits = np.random.default_rng(0), {}
    for split, each in (("train", train), ("test", test)):
        x = random.integers(256, size=(clients * each, side, side), dtype=np.uint8)
        owners = np.repeat([f"f{client:04}" for client in range(clients)], each)
        splits[split] = Samples(x, np.arange(len(x)) % classes, owners)
    return splits


def leaf(root: Path, splits: Splits) -> Settings:
    """LEAF puts 100 users in a file."""
    for split, samples in splits.items():
        clients = list(samples.by_client())
        (root / split).mkdir()
        for first in range(0, len(clients), 100):
            some = clients[first : first + 100]
            users = {name: {"x": (x.reshape(len(x), -1) / 255).tolist(), "y": y.tolist()} for name, x, y in some}
            content = {"users": list(users), "num_samples": [len(y) for _, _, y in some], "user_data": users}
            (root / split / f"all_data_{first // 100}.json").write_text(json.dumps(content))
    return {"data": str(root)}


def hdf5(root: Path, splits: Splits) -> Settings:
    import h5py

    for split, samples in splits.items():
        with h5py.File(root / f"fed_emnist_{split}.h5", "w") as file:
            for name, x, y in samples.by_client():
                file[f"examples/{name}/pixels"] = x / np.float32(255)
                file[f"examples/{name}/label"] = y.astype(np.int32)
    return {"data": str(root)}


def medmnist(root: Path, splits: Splits) -> Settings:
    arrays = {}
    for split, (x, y, _) in (splits | {"val": splits["test"]}).items():
        arrays |= {f"{split}_images": x, f"{split}_labels": y[:, None].astype(np.uint8)}
    np.savez_compressed(root / "mednist.npz", **arrays)
    return {"data": str(root / "mednist.npz")}


def npy(root: Path, splits: Splits) -> Settings:
    for split, samples in splits.items():
        for key, array in zip(("x", "y", "client"), samples, strict=True):
            np.save(root / f"{key}_{split}.npy", array)
    return {"data": str(root), "partition": "natural"}


def client_npz(root: Path, splits: Splits) -> Settings:
    for split, samples in splits.items():
        (root / split).mkdir()
        for name, x, y in samples.by_client():
            np.savez(root / split / f"{name}.npz", x=x, y=y)
    return {"data": str(root)}


def client_csv(root: Path, splits: Splits) -> Settings:
    """Each image's first row gives the features."""
    for split, samples in splits.items():
        for name, x, y in samples.by_client():
            (root / name).mkdir(exist_ok=True)
            pd.DataFrame(x[:, 0]).add_prefix("pixel").assign(label=y).to_csv(root / name / f"{split}.csv", index=False)
    return {"data": str(root)}


def client_images(root: Path, splits: Splits) -> Settings:
    for split, samples in splits.items():
        for row, (image, label, owner) in enumerate(zip(*samples, strict=True)):
            (folder := root / owner / split / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / f"{row}.png")
    return {"data": str(root), "per_client": True}


def hugging_face(root: Path, splits: Splits) -> Settings:
    import datasets

    def encoded(image: np.ndarray) -> dict[str, Any]:
        Image.fromarray(image).save(buffer := io.BytesIO(), "png")
        return {"bytes": buffer.getvalue(), "path": None}

    data = datasets.DatasetDict()
    for split, (x, y, owners) in splits.items():
        columns = {"image": list(map(encoded, x)), "writer_id": owners, "character": y}
        data[split] = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    return {"data": data, "label_column": "character", "client_column": "writer_id", "partition": "natural"}


def saved_to_disk(root: Path, splits: Splits) -> Settings:
    settings = hugging_face(root, splits)
    settings["data"].save_to_disk(root)
    return settings | {"data": str(root)}


def parquet(root: Path, splits: Splits) -> Settings:
    settings = hugging_face(root, splits)
    for split, data in settings["data"].items():
        for shard in range(2):
            data.shard(2, shard).to_parquet(root / "data" / f"{split}-{shard:05}-of-00002.parquet")
    return settings | {"data": str(root)}


def dict_samples(root: Path, splits: Splits) -> Settings:
    keys = ("image", "label", "client")
    train, test = ([dict(zip(keys, row, strict=True)) for row in zip(*own, strict=True)] for own in splits.values())
    return {"data": train, "test_data": test, "partition": "natural"}


def indices(root: Path, splits: Splits) -> Settings:
    """Beside .npy files, which take next to no time."""
    owners = pd.Series(splits["train"].owners)
    lists = {name: rows.tolist() for name, rows in owners.groupby(owners).indices.items()}
    (root / "clients.json").write_text(json.dumps(lists))
    (root / "data").mkdir()
    return npy(root / "data", splits) | {"partition": str(root / "clients.json")}


def flower(root: Path, splits: Splits) -> Settings:
    from flwr_datasets.partitioner import NaturalIdPartitioner

    return npy(root, splits) | {"partition": NaturalIdPartitioner(partition_by="client")}


# Each format's writer, and its smaller number of clients.
FORMATS: dict[str, tuple[Callable[[Path, Splits], Settings], int]] = {
    **{write.__name__: (write, 34) for write in (hdf5, medmnist, npy, client_npz, dict_samples, indices)},
    **{
        write.__name__: (write, 3)
        for write in (leaf, client_csv, client_images, hugging_face, saved_to_disk, parquet, flower)
    },
}


def seconds(settings: Settings) -> tuple[float, float]:
    """On the clock and of the CPU, from the settings until every client has its samples."""
    began = time.perf_counter(), time.process_time()
    cache = Cache()
    config = with_clients(configure(read(settings)), cache)
    draw_population(config, cache, [cache.arrays(task) for task in config.tasks.values()])
    return time.perf_counter() - began[0], time.process_time() - began[1]


def devices(root: Path, count: int) -> Settings:
    """FedScale's two tables, with 20 intervals for each device, for a run with few clients."""
    random = np.random.default_rng(0)
    capacities = {"computation": random.uniform(10, 200, count), "communication": random.uniform(1e3, 5e4, count)}
    pd.DataFrame(capacities).to_csv(root / "capacities.csv", index=False)
    active = np.tile(np.arange(20) * 1000, count) + random.integers(500, size=20 * count)
    trace = {"client": np.arange(count).repeat(20), "active": active, "inactive": active + 400, "finish_time": 20_000}
    pd.DataFrame(trace).to_csv(root / "trace.csv", index=False)
    speeds = {"name": "fedscale", "path": root / "capacities.csv"}
    return {"speeds": speeds, "devices": {"trace": root / "trace.csv"}, "tasks": {"t": {"data": "demo-digits"}}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", help=f"any of {', '.join(FORMATS)}, devices; by default all")
    names = parser.parse_args().formats or [*FORMATS, "devices"]
    print("| Format | Size | Seconds | CPU seconds |\n|---|---|---|---|")
    for name in names:
        for scale in (1, 100):
            with TemporaryDirectory() as folder:
                if name == "devices":
                    settings, size = devices(Path(folder), 1000 * scale), f"{1000 * scale:,} devices"
                else:
                    write, clients = FORMATS[name]
                    settings = {"tasks": {"t": write(Path(folder), made_up(clients * scale))}}
                    size = f"{clients * scale:,} clients"
                if scale == 1:
                    seconds(settings)  # so that imports are not timed
                print("| `{}` | {} | {:.2f} | {:.2f} |".format(name, size, *seconds(settings)), flush=True)


if __name__ == "__main__":
    main()
