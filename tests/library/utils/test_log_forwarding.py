"""Forwarding log records to a `progress` callback."""

import logging

import pytest

from captionry.utils.events import LOGGER_NAMES, LogEvent, forward_logs, ignore_event, with_log_forwarding

logger = logging.getLogger("captionry.example")


@pytest.fixture(autouse=True)
def reset_log_levels(caplog):
    for name in LOGGER_NAMES:
        caplog.set_level(logging.WARNING, name)


def get_logger_states():
    return [(logging.getLogger(name).level, list(logging.getLogger(name).handlers)) for name in LOGGER_NAMES]


def test_only_captionry_records_from_info_upward_are_forwarded():
    events = []
    with forward_logs(events.append):
        logger.debug("debug")
        logger.info("%d images", 3)
        logging.getLogger("captionry_jobs.example").warning("warning")
        logging.getLogger("another_library").error("error")
    logger.warning("after the block")
    assert events == [LogEvent("3 images"), LogEvent("warning", is_warning=True)]


def test_loggers_are_restored_after_exception():
    expected = get_logger_states()
    with pytest.raises(KeyError), forward_logs([].append):
        raise KeyError
    assert get_logger_states() == expected


def test_nested_blocks_forward_each_record_once_to_each_callback():
    outer_events = []
    inner_events = []
    with forward_logs(outer_events.append):
        with forward_logs(outer_events.append), forward_logs(inner_events.append):
            logger.info("inner")
        logger.info("outer")
    assert outer_events == [LogEvent("inner"), LogEvent("outer")]
    assert inner_events == [LogEvent("inner")]


def test_default_callback_leaves_loggers_unchanged():
    expected = get_logger_states()
    with forward_logs(ignore_event):
        assert get_logger_states() == expected


def test_decorator_forwards_to_progress_argument():
    @with_log_forwarding
    def run_job(value, *, progress=ignore_event):
        logger.info("running")
        return value

    events = []
    assert run_job(1, progress=events.append) == 1
    assert run_job(2) == 2
    assert events == [LogEvent("running")]
