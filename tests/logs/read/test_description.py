import pytest

from jaxroll import logs
from jaxroll.logs import _description


def test_load_config(tmp_path):
    assert logs.load_config(tmp_path / "missing") is None
    file = tmp_path / "jaxroll-run.json"
    assert logs.load_config(tmp_path) is None
    for config in (None, {}, {"lr": 0.1, "net": {"sizes": [64, 64], "name": "é"}}):
        _description.store(tmp_path, _description.Description(config, [], []))
        assert logs.load_config(str(tmp_path)) == config
    for text in (file.read_text()[:-9], "", "[]", '{"config": 1}'):
        file.write_text(text)
        with pytest.raises(ValueError, match=r"run\.json is damaged"):
            logs.load_config(tmp_path)
