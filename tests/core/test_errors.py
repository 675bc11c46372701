import logging
import pickle

import pytest

from helpers import run_cli, write_text_file
from lapsight.core.errors import Problems, UserError
from lapsight.core.logs import configure_logging
from lapsight.core.setting_names import format_setting, use_setting_aliases


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("data.fps", "--fps 1"),
        ("data.fps_limit", "data.fps_limit=1"),
        ("augment.scale", "seg.augment.scale=1"),
    ],
)
def test_format_setting_uses_aliases_only_within_the_block(key, expected):
    with use_setting_aliases({"data.fps": "--fps", "augment": "seg.augment"}):
        assert format_setting(key, 1) == expected
    assert format_setting(key, 1) == f"{key}=1"


def test_user_error_keeps_its_key_through_a_collector_and_a_pickle():
    with pytest.raises(UserError) as raised, Problems() as errors, errors.collect():
        raise UserError.from_setting("data.fps", 0, "must be positive.")
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.key, str(error)) == ("data.fps", "data.fps=0: must be positive.")


def test_error_collector_gives_no_key_to_several_errors():
    with pytest.raises(UserError) as raised, Problems() as errors:
        errors.add("first", key="a")
        errors.add("second", key="b")
    assert (raised.value.key, raised.value.messages) == (None, ("first", "second"))


def test_score_command_keeps_a_path_that_looks_like_a_setting(tmp_path):
    path = write_text_file(
        tmp_path / "data.fps=25/phases.csv", "video,start_s,end_s,phase\na,5,0,x\n"
    )
    with pytest.raises(UserError, match=r"data\.fps=25"):
        run_cli("score", "rsd", "--truth", path.parent, "--pred", tmp_path)


def test_configure_logging_prints_each_message_once(capsys):
    configure_logging()
    configure_logging()
    logging.getLogger("lapsight.sources").info("[bold]%s", "text")
    assert capsys.readouterr().err == "[bold]text\n"
