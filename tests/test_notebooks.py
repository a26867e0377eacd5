"""The notebooks run from top to bottom. Their own assertions check what their prose claims."""

import json
import os
import sys
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
NEEDS = dict.fromkeys(["7_offline", "9_alphazero"], pytest.mark.suites)  # for Minari and Pgx
# A notebook shows a figure by saving it, and would only print an error that was raised there.
NOTE_TITLES = """
from matplotlib.backend_bases import FigureCanvasBase

_titled = []

def _noting(canvas, *args, _save=FigureCanvasBase.print_figure, **kwargs):
    _titled.append(canvas.figure.get_suptitle() or all(ax.get_title() for ax in canvas.figure.axes))
    return _save(canvas, *args, **kwargs)

FigureCanvasBase.print_figure = _noting
"""
CHECK_TITLES = "assert _titled and all(_titled), 'A figure has no title.'"


def test_the_notebooks_are_found():
    assert len(NOTEBOOKS) >= 7


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_is_saved_with_clean_outputs(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    cells = [cell for cell in cells if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not any(output["output_type"] == "error" for output in outputs)
    assert not any("Warning" in "".join(output.get("text", "")) for output in outputs)
    assert path.stat().st_size < 400_000


@pytest.mark.parametrize(
    "path",
    [pytest.param(x, id=x.stem, marks=NEEDS.get(x.stem, pytest.mark.slow)) for x in NOTEBOOKS],
)
def test_runs(path, tmp_path):
    import nbclient
    import nbformat
    from jupyter_client.kernelspec import KernelSpecManager
    from jupyter_client.manager import AsyncKernelManager

    # An installed "python3" kernel may belong to another interpreter.
    kernels = tmp_path / "kernels"
    (kernels / "current").mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec = {"argv": argv, "display_name": "current", "language": "python"}
    (kernels / "current" / "kernel.json").write_text(json.dumps(spec))
    manager = AsyncKernelManager(
        kernel_name="current", kernel_spec_manager=KernelSpecManager(kernel_dirs=[str(kernels)])
    )
    # The tests turn XLA's optimizations off, which makes training slow.
    env = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    env.pop("MPLBACKEND", None)

    notebook = nbformat.read(path, as_version=4)
    first, last = map(nbformat.v4.new_code_cell, (NOTE_TITLES, CHECK_TITLES))
    notebook.cells = [first, *notebook.cells, last]
    client = nbclient.NotebookClient(notebook, manager, timeout=600, startup_timeout=300)
    client.execute(cwd=str(tmp_path), env=env, cleanup_kc=True)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
