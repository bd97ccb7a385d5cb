"""The typed report and its charts and text, tested on the stored reports of format version 1."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from captionry import CaptionryError
from captionry.recipe.phases import PHASES
from captionry.report.charts import build_trade_off_plots, build_training_charts
from captionry.report.formatting import describe_selection
from captionry.report.page import render_page
from captionry.report.runs import read_report
from captionry.report.schema import PhaseResult, Report, SearchSummary
from captionry.storage.paths import Location

STORED_RUNS = Path(__file__).parents[2] / "stored" / "v1" / "training"


def read_stored_content(name):
    return json.loads((STORED_RUNS / name / "report.json").read_text())


@pytest.mark.parametrize("name", ["run", "search"])
def test_stored_report_round_trips_and_renders(name):
    report = read_report(Location.from_uri(STORED_RUNS / name))
    assert json.dumps(report.to_dict()) == json.dumps(read_stored_content(name))
    page = render_page(report, {})
    assert f"{100 * report.scores['test']['CIDEr']:.1f}" in page
    assert ('id="search"' in page) == (name == "search")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"selected": {"phase": "mle"}}, r"is damaged \(selected\.epoch: Field required\)"),
        ({"selected": "a future layout", "format_version": 2}, "Upgrade Captionry"),
    ],
)
def test_unreadable_report_names_the_cause(tmp_path, changes, message):
    (tmp_path / "report.json").write_text(json.dumps(read_stored_content("run") | changes))
    with pytest.raises(CaptionryError, match=message):
        read_report(Location.from_uri(tmp_path))


def test_reading_and_describing_a_report_does_not_import_torch():
    script = "import sys, captionry.report.runs, captionry.report.formatting; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_registered_phase_appears_in_the_charts_the_page_and_the_selection(monkeypatch):
    content = read_stored_content("run")
    content["selected"] = {"phase": "mle", "epoch": 1}
    content["data"]["splits"]["val"]["images"] = 1000
    for key in ("phases", "validation", "validation_details"):
        content[key]["polish"] = content[key]["mle"]
    report = Report.model_validate(content)
    assert "polish: " in render_page(report, {})  # An unregistered phase is titled by its name.

    monkeypatch.setitem(PHASES, "polish", replace(PHASES["mle"], name="polish", title="Polishing"))
    cider_chart, loss_chart, *_ = build_training_charts(report.phases)
    assert [tick.label for tick in cider_chart.phase_starts] == [PHASES["mle"].title, PHASES["gan"].title, "Polishing"]
    assert [tick.label for tick in loss_chart.phase_starts] == [PHASES["mle"].title, "Polishing"]
    assert "Polishing, beam" in render_page(report, {})
    assert "The Polishing phase did not beat it" in describe_selection(report)


def test_model_with_zero_validation_cider_is_not_called_best():
    content = read_stored_content("run")
    for phase in content["validation"]:
        for row in content["phases"][phase]["history"]:
            row["val"]["CIDEr"] = 0.0
    assert "CIDEr was 0 at every epoch" in describe_selection(Report.model_validate(content))


def test_constant_curve_of_one_epoch_has_two_ticks():
    history = [{"epoch": 1, "step": 1, "train": {"loss": 0}, "val": {"CIDEr": 0}}]
    chart, *_ = build_training_charts({"mle": PhaseResult(best_epoch=1, seconds=0, history=history)})
    assert len(chart.y_ticks) == 2


def test_trade_off_plots_omit_a_collapsed_trial():
    search = read_stored_content("search")["search"]
    metrics_by_trial = [
        {"CIDEr": 0.8, "words_used": 400},
        {"CIDEr": 0.1, "words_used": 9},
        {},
        {"CIDEr": 0.5, "words_used": 500},
    ]
    trials = [
        search["trials"][0] | {"number": number, "state": "stopped", "figures": metrics}
        for number, metrics in enumerate(metrics_by_trial)
    ]
    (plot,) = build_trade_off_plots(SearchSummary.model_validate(search | {"trials": trials, "best": 0}))
    assert [point.trial_number for point in plot.points] == [0, 3]
