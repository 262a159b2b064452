import hashlib
import pickle
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread
from types import SimpleNamespace

import numpy as np
import pytest
from data.helpers import get_load_error, load_dataset
from filelock import FileLock
from numpy.testing import assert_array_equal
from torchvision.datasets import CIFAR10, MNIST, FashionMNIST

from bsdegen_fast.data import download, named


def compute_md5(file):
    return hashlib.md5(file.read_bytes()).hexdigest()


@pytest.fixture
def server(tmp_path, write_mnist, monkeypatch):
    """A mock server for MNIST and FashionMNIST, which simulates the fault that `server.fault` names."""
    state = SimpleNamespace(directory=write_mnist(tmp_path / "served"), fault=None, requests=[], finished=Event())

    monkeypatch.setattr(download, "RETRY_DELAY_SECONDS", (0, 0))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path)
            file = state.directory / self.path[1:]
            if state.fault == "hang":
                state.finished.wait()
            elif state.fault == "busy" and state.requests.count(self.path) < 3:
                self.send_error(503)
            elif state.fault == "missing" or not file.exists():
                self.send_error(404)
            else:
                self.send_body(file.read_bytes())

        def send_body(self, body):
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if state.fault == "truncated":
                self.wfile.write(body[:20])
            elif state.fault == "slow":
                chunk_size = len(body) // 12 + 1
                for start in range(0, len(body), chunk_size):
                    time.sleep(0.1)
                    self.wfile.write(body[start : start + chunk_size])
            else:
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        http.handle_error = lambda *_: None  # a client that times out breaks the pipe
        Thread(target=http.serve_forever, args=(0.005,)).start()
        state.url = f"http://127.0.0.1:{http.server_port}/"
        for dataset_class in (MNIST, FashionMNIST):
            monkeypatch.setattr(dataset_class, "mirrors", [state.url])
            monkeypatch.setattr(
                dataset_class, "resources", [(file.name, compute_md5(file)) for file in state.directory.iterdir()]
            )
        yield state
        state.finished.set()
        http.shutdown()


@pytest.fixture
def cifar(server, tmp_path, monkeypatch):
    """Serves two images in CIFAR-10's format, and returns them."""
    images = np.random.default_rng(0).integers(0, 256, (2, 3, 32, 32), np.uint8)
    directory = tmp_path / CIFAR10.base_folder
    directory.mkdir()
    contents = {
        "data_batch_1": {"data": images.reshape(2, -1), "labels": [1, 0]},
        "test_batch": {"data": images[1:].reshape(1, -1), "labels": [0]},
        "batches.meta": {"label_names": ["airplane", "automobile"]},
    }
    for name, content in contents.items():
        (directory / name).write_bytes(pickle.dumps(content))
    with tarfile.open(server.directory / CIFAR10.filename, "w:gz") as archive:
        archive.add(directory, directory.name)
    monkeypatch.setattr(CIFAR10, "url", server.url + CIFAR10.filename)
    monkeypatch.setattr(CIFAR10, "tgz_md5", compute_md5(server.directory / CIFAR10.filename))
    monkeypatch.setattr(CIFAR10, "train_list", [["data_batch_1", compute_md5(directory / "data_batch_1")]])
    monkeypatch.setattr(CIFAR10, "test_list", [["test_batch", compute_md5(directory / "test_batch")]])
    monkeypatch.setitem(CIFAR10.meta, "md5", compute_md5(directory / "batches.meta"))
    return images


@pytest.fixture
def short_timeout(monkeypatch):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.8)


def test_packaged_sample_is_balanced_and_has_no_test_split():
    sample = load_dataset("sample")
    assert sample.values.shape == (2000, 1, 28, 28)
    assert sample.labels.bincount().tolist() == [200] * 10
    assert list(sample.class_names) == FashionMNIST.classes
    assert "no test split" in get_load_error("sample", "test")


def test_files_on_disk_are_used(server, write_mnist, gray, tmp_path):
    write_mnist(named.SYSTEM_DATASET_ROOT / "fashion-mnist")
    write_mnist(tmp_path / "MNIST" / "raw", "{}-{}-idx{}-ubyte")
    default = load_dataset(None)
    digits = load_dataset("mnist", "test", download_dir=str(tmp_path))
    assert default.source == "fashion-mnist"
    assert default.class_names[1] == "Trouser"
    assert digits.class_names[1] == "1"
    assert_array_equal(default.values, gray[:, None])
    assert_array_equal(digits.values, gray[4:, None])
    assert server.requests == []


@pytest.mark.parametrize(("name", "file_count"), [(None, 2), ("mnist", 2), ("cifar-10", 1)])
def test_concurrent_loads_download_once(server, cifar, gray, name, file_count):
    with ThreadPoolExecutor(4) as pool:
        for dataset in pool.map(load_dataset, [name] * 4):
            assert_array_equal(dataset.values, cifar if name == "cifar-10" else gray[:, None])
    assert len(server.requests) == file_count


def test_download_falls_back_to_next_mirror(server, monkeypatch):
    monkeypatch.setattr(MNIST, "mirrors", [f"{server.url}moved/", server.url])
    assert load_dataset("mnist").labels.tolist() == list(range(6))


@pytest.mark.parametrize(
    ("fault", "cause"), [("missing", "Not Found"), ("truncated", "IncompleteRead"), ("hang", "timed out")]
)
@pytest.mark.parametrize("name", ["fashion-mnist", "cifar-10"])
def test_failed_download_raises_and_leaves_no_files(server, cifar, tmp_path, monkeypatch, name, fault, cause):
    server.fault = fault
    root = tmp_path / "root"
    with monkeypatch.context() as patch:
        patch.setattr(download, "TIMEOUT_SECONDS", 0.1 if fault == "hang" else 30)
        message = get_load_error(name, download_dir=str(root))
    assert server.url in message
    assert cause in message
    assert {file.name for file in root.rglob("*") if file.is_file()} <= {".lock"}
    server.fault = None
    assert load_dataset(name, download_dir=str(root)).source == name


def test_busy_server_is_retried_and_a_missing_file_is_not(server, tmp_path):
    server.fault = "missing"
    get_load_error("mnist", download_dir=str(tmp_path / "root"))
    assert len(server.requests) == 1
    server.fault = "busy"
    assert load_dataset("mnist", download_dir=str(tmp_path / "root")).source == "mnist"


def test_downloaded_file_mode_follows_umask(server, tmp_path):
    load_dataset("mnist", download_dir=str(tmp_path / "root"))
    (tmp_path / "new").touch()
    assert {file.stat().st_mode for file in (tmp_path / "root").rglob("*.gz")} == {(tmp_path / "new").stat().st_mode}


def test_partial_download_files_are_replaced(server, cifar, tmp_path):
    root = tmp_path / "root"
    for leftover in (
        f".{CIFAR10.filename}.partial",
        CIFAR10.filename,
        f".unpacking/{CIFAR10.base_folder}/stray",
        ".lock",
    ):
        (root / leftover).parent.mkdir(parents=True, exist_ok=True)
        (root / leftover).write_text("half")
    test = load_dataset("cifar-10", "test", download_dir=str(root))
    assert_array_equal(test.values, cifar[1:])
    assert test.labels.tolist() == [0]
    assert test.class_names == ("airplane", "automobile")


def test_modified_cifar_batch_is_not_unpickled(cifar, tmp_path, monkeypatch):
    (tmp_path / CIFAR10.base_folder / "data_batch_1").write_bytes(pickle.dumps("changed"))
    monkeypatch.setattr(pickle, "load", lambda *_, **__: pytest.fail("unpickled"))
    assert "missing or corrupt" in get_load_error("cifar-10", download_dir=str(tmp_path))


def test_default_dataset_falls_back_to_sample_on_timeout(server, short_timeout):
    server.fault = "hang"
    dataset = load_dataset(None)
    assert dataset.source == "sample"
    assert "timed out" in dataset.description


def test_slow_download_completes_with_progress_bar(server, short_timeout, capsys):
    server.fault = "slow"
    assert load_dataset(None).source == "fashion-mnist"
    assert "%|" in capsys.readouterr().err


def test_default_dataset_waits_for_download_lock(server, short_timeout, tmp_path, capsys):
    raw = tmp_path / "FashionMNIST" / "raw"
    raw.mkdir(parents=True)
    with ThreadPoolExecutor() as pool, FileLock(raw / ".lock"):
        loading = pool.submit(load_dataset, None, download_dir=str(tmp_path))
        while "Waiting for another process" not in capsys.readouterr().err:
            assert not loading.done()
            time.sleep(0.05)
    assert loading.result().source == "fashion-mnist"


def test_unwritable_download_directory_raises_or_falls_back(server, tmp_path):
    file = tmp_path / "file"
    file.touch()
    assert "--download-dir" in get_load_error("mnist", download_dir=str(file))
    assert load_dataset(None, download_dir=str(file)).source == "sample"


def test_default_test_split_has_no_fallback(server):
    server.fault = "missing"
    assert "t10k-images" in get_load_error(None, "test")
