"""Writing a first settings file, and reading one as people save it."""

import re
import tomllib

import pytest

from ingest.samples import assert_same, business, read
from lowtail.config.ingest import IngestSettings
from lowtail.errors import InputError
from lowtail.ingest import read_settings_file, settings_template


def test_the_template_gives_the_same_dataset_and_lists_every_setting():
    text = settings_template(business())
    assert tomllib.loads(text)["terminated"] == "done"
    assert_same(read(business(), **tomllib.loads(text)), read(business()))
    uncommented = tomllib.loads(re.sub(r"(?m)^# (\w+ = )", r"\1", text))
    assert set(uncommented) == set(IngestSettings.model_fields)
    assert IngestSettings(**uncommented).state == ("segment", "balance", "tickets", "active")


def test_the_template_marks_a_role_that_was_not_found():
    text = settings_template(business().rename({"action": 'the "offer"\nmade'}))
    assert "action" not in tomllib.loads(text)
    assert 'NOT FOUND: set this.\n# action = "COLUMN"' in text


def test_a_file_saved_on_windows(tmp_path):
    (path := tmp_path / "a.toml").write_bytes(b'\xef\xbb\xbfNext-State = "x"\r\ngamma = 0.9\r\n')
    assert read_settings_file(path) == {"next_state": "x", "gamma": 0.9}


@pytest.mark.parametrize(
    ("content", "problem"),
    [(b"tau = 0.1\naction = offer\n", "line 2.*action = offer"), (b"\xff\xfea\0", "UTF-8")],
)
def test_a_faulty_file_names_the_cause(tmp_path, content, problem):
    (path := tmp_path / "a.toml").write_bytes(content)
    with pytest.raises(InputError, match=f"a.toml.*{problem}"):
        read_settings_file(path)
