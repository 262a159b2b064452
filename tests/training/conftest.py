import numpy as np
import pytest
from training.helpers import make_images


@pytest.fixture(scope="session")
def data_file(tmp_path_factory):
    """The images of `make_images` as a .npy file."""
    path = tmp_path_factory.mktemp("data") / "images.npy"
    np.save(path, make_images().numpy())
    return path


@pytest.fixture
def no_previews(monkeypatch):
    """Skips the sample images and the quick distance, which take most of a tiny run's time."""
    monkeypatch.setattr("bsdegen_fast.training.progress.ProgressMonitor.write_preview", lambda *_: None)
