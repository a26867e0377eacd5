"""Everything that takes a path reads it in the same way."""

import contextlib
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from jaxroll import checkpoint, datasets, driver, logs


def count(out, num_updates):
    options = {"out": out, "num_updates": num_updates, "resume": True, "progress": False}
    return driver.run(lambda n, _: (n + 1, {"n": n}), 0, jax.random.key(0), **options)


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    for name in ("home", "work"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "work")


@pytest.mark.parametrize("name", ["run[1]", "hidden=[64,64]/a", "a\\b", "a*?", "~/run"])
def test_a_run_resumes_from_any_folder(name):
    count(name, 2)
    assert count(name, 4).state == checkpoint.restore(f"{name}/checkpoint", 0) == 4
    assert logs.load_progress(name)["n"].tolist() == [0, 1, 2, 3]
    logs.MonitorWriter(name).close()
    assert logs.load_results(name).empty
    assert not Path("~").exists()
    with pytest.raises(ValueError, match=r"Did you mean .*checkpoint\?"):
        checkpoint.restore(name, 0)


def test_a_save_that_orbax_leaves_unreadable_keeps_the_old_one(monkeypatch):
    checkpoint.save("run[1]", jnp.ones(2))
    with monkeypatch.context() as patch:
        patch.setattr("jaxroll.checkpoint._orbax._plain_name", contextlib.nullcontext)
        with contextlib.suppress(OSError):  # a later Orbax may manage the name
            checkpoint.save("run[1]", jnp.ones(2))
    assert checkpoint.restore("run[1]", jnp.zeros(2)).tolist() == [1, 1]


@pytest.mark.parametrize("url", ["scheme://store/run", Path("scheme://store/run")])
@pytest.mark.parametrize(
    "use",
    [
        logs.Logger,
        logs.MonitorWriter,
        logs.load_results,
        logs.load_progress,
        datasets.from_d4rl,
        datasets.from_ogbench,
        lambda url: checkpoint.save(url, 0),
        lambda url: count(url, 1),
    ],
)
def test_urls_are_refused(use, url):
    with pytest.raises(ValueError, match="is a URL"):
        use(url)
    assert list(Path().iterdir()) == []
