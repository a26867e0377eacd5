"""Runs every Python block of the README and the docs. The blocks of a page share a namespace."""

import re

import jax
import pytest

from jaxroll import checkpoint, logs
from tests.recipes import BLOCK, ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def programs():
    for page in PAGES:
        text, groups = page.read_text(encoding="utf-8"), {}
        for block in BLOCK.finditer(text):
            padding = "\n" * text.count("\n", 0, block.start(2))  # keeps line numbers right
            groups.setdefault(block[1], []).append(padding + block[2])
        for needs, blocks in groups.items():
            marker = getattr(pytest.mark, needs or "slow")
            yield pytest.param(page, blocks, marks=marker, id=f"{page.name}-{needs or 'base'}")


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize(("page", "blocks"), list(programs()))
def test_code_blocks_run(page, blocks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        for block in blocks:
            exec(compile(block, str(page), "exec"), namespace)
    if page.name == "README.md":
        assert namespace["result"].metrics["return_mean"] > 400


@pytest.mark.slow
def test_the_readmes_agent_logs_every_episode_of_4096_environments(tmp_path):
    code = BLOCK.search((ROOT / "README.md").read_text(encoding="utf-8"))[2]
    code = code.replace("num_envs=32", "num_envs=4096")
    # The first updates have the shortest episodes, and so the most.
    code = code.replace("num_updates=300", f"num_updates=6, out={str(tmp_path)!r}")
    names = {}
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        exec(code, names)
    mon = checkpoint.restore(tmp_path / "checkpoint", names["state"])[2]
    lengths = logs.load_results(tmp_path).groupby("env")["l"].sum()
    lengths = lengths.reindex(range(4096), fill_value=0).to_numpy()
    assert '"env_id": "CartPole-v1"' in (tmp_path / "monitor.csv").read_text()[:200]
    assert (lengths + mon.running_length == 6 * 32).all()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([\w./-]+)[^)]*\)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
