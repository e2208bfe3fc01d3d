import pytest


@pytest.fixture
def short_episodes_in_an_empty_directory(monkeypatch, tmp_path):
    monkeypatch.setattr("marlx.train.envs.EPISODE_STEPS", 3)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_curve(monkeypatch):
    """Drawing takes longer than these runs."""
    monkeypatch.setattr("marlx.train.run.draw_curve", lambda *_: None)
