"""Comparisons of runs in a bucket, and a video written to one."""

import io

import jax
import numpy as np
import pytest
from etils import epath
from PIL import Image

from jaxroll import _cli, collector, envs, logs, plot

pytestmark = pytest.mark.cloud


def test_the_command_compares_runs_in_a_bucket_and_writes_there(url):
    expected = {}
    for method, offset in {"ppo": 0.5, "pqn": 0}.items():
        for task, base in {"A-v0": 1, "B-v0": 2}.items():
            for seed in range(2):
                score = base + offset + seed / 4
                rows = "".join(f"{score},10,{t}\n" for t in range(5))
                log = f'#{{"t_start": 0, "env_id": "{task}"}}\nr,l,t\n{rows}'
                epath.Path(f"{url}/{method}/{task}/seed{seed}/monitor.csv").write_text(log)
                expected[method, task, f"{url}/{method}/{task}/seed{seed}"] = score
    folders = [f"{url}/ppo", f"{url}/pqn"]
    scores = logs.load_scores(*folders)
    assert scores.set_index(["method", "task", "run"])["score"].to_dict() == expected

    assert _cli.main(["compare", *folders, "--out", f"{url}/results.png"]) == 0
    assert "| ppo over pqn | 1.00 (1.00, 1.00) |" in epath.Path(f"{url}/results.md").read_text()
    assert Image.open(io.BytesIO(epath.Path(f"{url}/results.png").read_bytes())).format == "PNG"


def test_a_video_goes_into_a_bucket(url):
    env = envs.make("Catch-bsuite")
    policy = collector.random_policy(env)
    video = plot.video(env, policy, None, jax.random.key(0), path=f"{url}/catch.gif")
    stored = Image.open(io.BytesIO(epath.Path(f"{url}/catch.gif").read_bytes()))
    assert stored.n_frames == len(video.frames)
    scale = stored.height // len(video.frames[0])
    first = np.asarray(stored.convert("RGB"))[::scale, ::scale]
    np.testing.assert_array_equal(first, video.frames[0])
