import json

import pytest

from precast.runtime.errors import SettingsError
from precast.server.startup import read_template

SOURCE = "{{ messages[0].content }}!"


@pytest.mark.parametrize(
    "held", [SOURCE, [{"name": "tool_use", "template": ""}, {"name": "default", "template": SOURCE}]]
)
def test_template_is_taken_out_of_a_json_file(tmp_path, held):
    (path := tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": held}), "utf-8-sig")
    assert read_template(path) == SOURCE


@pytest.mark.parametrize("text", ["{}", "[]", '{"chat_template": null}', SOURCE])
def test_json_file_with_no_template_is_refused(tmp_path, text):
    (path := tmp_path / "chat_template.json").write_text(text)
    with pytest.raises(SettingsError, match="has no chat_template"):
        read_template(path)
