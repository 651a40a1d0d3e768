import pytest


@pytest.fixture
def datasets(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path_factory.getbasetemp() / "hugging-face"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    import datasets

    return datasets
