"""Copies of the examples, made with the manual's commands."""

import ast
import importlib
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.examples.test_examples import NAMES, OPTIMIZED, score

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/examples.md").read_text("utf-8")
COPY, RUN = re.search(r"```sh\n(mkdir my_agent\n.*?)(python .*?)\n```", MANUAL, re.DOTALL).groups()


def copy(names, folder):
    (folder / "jaxroll").symlink_to(ROOT / "jaxroll")
    subprocess.run(["sh", "-ec", COPY.replace("dqn", names)], cwd=folder, check=True)
    (folder / "jaxroll").unlink()
    return folder / "my_agent"


@pytest.mark.parametrize("name", [*NAMES, "mappo", "impala"])
def test_a_copy_needs_nothing_from_the_installed_examples(name, tmp_path, monkeypatch, capsys):
    folder = copy(f"{name} ppo" if name in ("recurrent_ppo", "mappo") else name, tmp_path)
    assert not any("jaxroll.examples" in file.read_text("utf-8") for file in folder.iterdir())
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "argv", [name, "--help"])
    try:
        with pytest.raises(SystemExit, match="0"):
            runpy.run_path(str(folder / f"{name}.py"), run_name="__main__")
    finally:
        helper = sys.modules.pop("_experiment")
        sys.modules.pop("ppo", None)
    assert Path(helper.__file__).parent == folder
    assert "--total-steps" in capsys.readouterr().out


@pytest.mark.parametrize("file", sorted(ROOT.glob("jaxroll/examples/*.py")), ids=lambda f: f.name)
def test_an_example_uses_only_public_names(file):
    source = file.read_text("utf-8")
    assert set(re.findall(r"^\s*(?:from|import) jaxroll\.(\w+)", source, re.M)) <= {"examples"}
    nodes, package = list(ast.walk(ast.parse(source))), importlib.import_module("jaxroll")
    imports = [n for n in nodes if isinstance(n, ast.ImportFrom) and n.module == "jaxroll"]
    imported = {alias.name for node in imports for alias in node.names}
    assert imported <= set(package.__all__)
    for node in nodes:
        match node:
            case ast.Attribute(value=ast.Name(id=module), attr=name) if module in imported:
                assert name in getattr(package, module).__all__


@pytest.mark.slow
def test_the_copy_of_dqn_reaches_its_documented_score(tmp_path):
    copy("dqn", tmp_path)
    env = OPTIMIZED | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(RUN.split(), cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert 475 <= score(done.stdout.splitlines()) <= 500
