import gzip
import hashlib
import io
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from zipfile import ZipFile

import numpy as np
import pytest
from scipy.io import savemat

from vmfl.data import downloads
from vmfl.data.sources import load
from vmfl.utils.errors import VmflError

IMAGES = np.arange(3 * 5 * 6, dtype=np.uint8).reshape(3, 5, 6)


def idx(array):
    array = np.asarray(array, np.uint8)
    return gzip.compress(bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes())


def zipped(files):
    with ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


MNIST = [idx(IMAGES), idx([2, 0, 1]), idx(IMAGES[:1]), idx([1])]


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Serves made-up contents for a known data set's files from this machine, with an empty cache."""
    site = SimpleNamespace(files={}, requests=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            site.requests.append(self.path)
            content = site.files.get(self.path[1:])
            self.send_response(404 if content is None else 200)
            self.end_headers()
            self.wfile.write(content or b"")

        def log_message(self, *_):
            pass

    def start(name, contents):
        remote = downloads.REMOTES[name]
        site.files = dict(zip(remote.files, contents, strict=True))
        sums = {file: hashlib.md5(content).hexdigest() for file, content in site.files.items()}
        url = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setitem(downloads.REMOTES, name, remote._replace(url=url, files=sums))
        return site

    monkeypatch.setenv("VMFL_DATA", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield start
        server.shutdown()


def test_two_readers_download_once(serve, capsys):
    serve("mnist", MNIST)
    with ThreadPoolExecutor(2) as pool:
        for arrays in pool.map(load, ["mnist", "mnist"]):
            assert np.array_equal(arrays.x_train[..., 0], IMAGES)
            assert (arrays.y_train.tolist(), arrays.y_test.tolist()) == ([2, 0, 1], [1])
    assert capsys.readouterr().err.count("Downloading mnist") == 1


def test_cifar10_is_decoded_from_planes(serve):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for label, name in [(3, "test_batch"), *((n - 1, f"data_batch_{n}") for n in (3, 1, 2, 5, 4))]:
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}.bin")
            member.size = 3073
            archive.addfile(member, io.BytesIO(bytes([label, 0, 9, *[10] * 1022, *[20] * 1024, *[30] * 1024])))
    serve("cifar10", [buffer.getvalue()])
    arrays = load("cifar10")
    assert arrays.x_train.shape == (5, 32, 32, 3)
    assert arrays.x_train[0, 0, :3].tolist() == [[0, 20, 30], [9, 20, 30], [10, 20, 30]]
    assert (arrays.y_train.tolist(), arrays.y_test.tolist()) == ([0, 1, 2, 3, 4], [3])


def test_gtsrb_is_resized_and_labelled(serve):
    def sign(red):
        return b"P6\n# a comment\n40 25\n255\n" + bytes([red, 2, 3]) * 1000

    train = {f"GTSRB/Final_Training/Images/{label:05}/00000_00000.ppm": sign(label) for label in (1, 0)}
    test = {f"GTSRB/Final_Test/Images/{number:05}.ppm": sign(50 + number) for number in (0, 1)}
    answers = {"GT-final_test.csv": "Filename;Width;ClassId\r\n00001.ppm;40;0\r\n00000.ppm;40;1\r\n"}
    serve("gtsrb", [zipped({**train, "GTSRB/Readme-Images.txt": ""}), zipped(test), zipped(answers)])
    arrays = load("gtsrb")
    assert arrays.x_train.shape == (2, 32, 32, 3) and arrays.x_train[:, 9, 9].tolist() == [[0, 2, 3], [1, 2, 3]]
    assert (arrays.y_train.tolist(), arrays.y_test.tolist()) == ([0, 1], [1, 0])


@pytest.mark.parametrize("content", [None, MNIST[2][:-5]], ids=["absent", "cut short"])
def test_a_failed_download_says_what_to_put_where(serve, tmp_path, content):
    site, name, folder = serve("mnist", MNIST), "t10k-images-idx3-ubyte.gz", tmp_path / "downloads" / "mnist"
    site.files[name] = content
    with pytest.raises(VmflError) as error:
        load("mnist")
    assert all(str(part) in str(error.value) for part in (tmp_path / "mnist.npz", folder, name))
    assert not [*tmp_path.rglob("*.npz"), *tmp_path.rglob("*.partial"), *tmp_path.rglob(name)]

    (folder / name).write_bytes(MNIST[2])
    site.requests.clear()
    assert load("mnist").y_test.tolist() == [1]
    assert set(site.requests) == {"/t10k-labels-idx1-ubyte.gz"}


def test_an_interruption_leaves_no_broken_cache(serve, tmp_path, monkeypatch, capsys):
    def interrupted(file, **_):
        file.write(b"PK")
        raise KeyboardInterrupt

    serve("mnist", MNIST)
    monkeypatch.setattr(np, "savez", interrupted)
    with pytest.raises(KeyboardInterrupt):
        load("mnist")
    assert "Copy mnist.npz" in capsys.readouterr().err
    assert not list(tmp_path.glob("mnist*"))


def test_cifar100_takes_the_fine_labels(serve):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name in ("test", "train"):
            member = tarfile.TarInfo(f"cifar-100-binary/{name}.bin")
            member.size = 3074
            archive.addfile(member, io.BytesIO(bytes([19, 99, *[10] * 1024, *[20] * 1024, *[30] * 1024])))
    serve("cifar100", [buffer.getvalue()])
    arrays = load("cifar100")
    assert (arrays.classes, arrays.x_train[0, 0, 0].tolist()) == (("99",), [10, 20, 30])


def test_svhn_calls_its_zero_ten(serve):
    images = np.stack([IMAGES] * 3, -1)
    savemat(buffer := io.BytesIO(), {"X": images.transpose(1, 2, 3, 0), "y": np.array([[10], [1], [2]], np.uint8)})
    serve("svhn", [buffer.getvalue()] * 2)
    arrays = load("svhn")
    assert np.array_equal(arrays.x_train, images) and arrays.y_test.tolist() == [0, 1, 2]


def test_emnist_is_upright_and_downloaded_once_for_all_its_parts(serve):
    files = {}
    for part in ("byclass-train", "byclass-test", "letters-train", "letters-test"):
        files[f"gzip/emnist-{part}-images-idx3-ubyte.gz"] = idx(IMAGES.transpose(0, 2, 1))
        files[f"gzip/emnist-{part}-labels-idx1-ubyte.gz"] = idx([1, 2, 26])
    archive = zipped(files)
    site = serve("emnist", [archive])
    assert np.array_equal(load("emnist").x_train[..., 0], IMAGES) and load("emnist").classes == ("1", "2", "26")
    serve("emnist-letters", [archive])
    site.requests.clear()
    assert load("emnist-letters").classes == ("0", "1", "25") and not site.requests
