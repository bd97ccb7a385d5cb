"""Training curves and the scatter plots of a search, in the coordinates of the page's SVG elements."""

import math
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from captionry.metrics.caption_statistics import LABELS
from captionry.recipe.phases import PHASES
from captionry.report.schema import PhaseResult, SearchSummary

WIDTH = 400
HEIGHT = 200
LEFT = 40
RIGHT = 392
TOP = 18
BOTTOM = 178

_MAX_EPOCH_TICKS = 8
_POINT_LABEL_WIDTH = 16
_NATURALNESS_METRICS = ("words_used", "distinct_3", "repeats", "copied", "AUC_greedy", "own_image_1")

_Series = dict[tuple[str, float], float]  # values by phase and epoch


class Tick(NamedTuple):
    coordinate: float
    label: str


class LineChart(NamedTuple):
    title: str
    lines: dict[str, list[tuple[float, float, str]]]  # by label; a point is x, y and the formatted value
    y_ticks: list[Tick]
    x_ticks: list[Tick]
    phase_starts: list[Tick]


class ScatterPoint(NamedTuple):
    x: float
    y: float
    trial_number: int
    state: str  # "best", or else the state of the trial


class ScatterPlot(NamedTuple):
    title: str
    points: list[ScatterPoint]
    y_ticks: list[Tick]
    x_ticks: list[Tick]


def build_training_charts(results: Mapping[str, PhaseResult]) -> list[LineChart]:
    """Return the charts for which `results` has data. A phase joins a chart by the metrics that it logs."""
    phases = [name for name in PHASES if name in results]
    generator_phases = [name for name in phases if PHASES[name].trains_generator]
    # A policy-gradient loss is not comparable with a cross-entropy, so such a phase is plotted by its reward.
    supervised_phases = [name for name in generator_phases if "reward" not in results[name].history[0].train]
    discriminator_phases = [
        name for name in phases if name not in generator_phases and "AUC_wrong" in results[name].history[0].val
    ]

    def read_series(names: Iterable[str], split: Literal["train", "val"], metric: str) -> _Series:
        """Return the values of `metric` in the phases `names`. Validation metrics are scaled by 100."""
        series: _Series = {}
        for name in names:
            for row in results[name].history:
                if split == "train" and metric in row.train:
                    series[name, row.epoch] = row.train[metric]
                elif split == "val" and metric in row.val:
                    series[name, row.epoch] = 100 * row.val[metric]
        return series

    pretraining_loss = read_series(discriminator_phases, "train", "loss")
    series_by_title = {
        "Validation CIDEr x100": {
            "the recipe's decoding": read_series(generator_phases, "val", "CIDEr"),
            "greedy": read_series(generator_phases, "val", "greedy_CIDEr"),
        },
        "Generator's loss": {"training": read_series(supervised_phases, "train", "loss")},
        "Reward of samples": {name: read_series(generator_phases, "train", name) for name in ("reward", "Q", "D")},
        "Discriminator's loss": {"training": pretraining_loss | read_series(generator_phases, "train", "D_loss")},
        "Discriminator's validation AUC x100": {
            "against wrong pairs": read_series(phases, "val", "AUC_wrong"),
            "against greedy captions": read_series(phases, "val", "AUC_greedy"),
        },
    }
    charts = []
    for title, series_by_label in series_by_title.items():
        lines: dict[str, _Series] = {}
        for label, series in series_by_label.items():
            # Two series are equal if the recipe decodes greedily, or if the reward is Q alone.
            if series and series not in lines.values():
                lines[label] = series
        if lines:
            charts.append(_build_line_chart(title, lines))
    return charts


def build_trade_off_plots(search: SearchSummary) -> list[ScatterPlot]:
    """Plot the CIDEr of each trial against each measure of naturalness."""
    # A collapsed trial is omitted, because it would compress the other points into one corner.
    min_cider = search.trials[search.best].metrics["CIDEr"] / 2
    plots = []
    for metric in _NATURALNESS_METRICS:
        trials = [trial for trial in search.trials if metric in trial.metrics and trial.metrics["CIDEr"] >= min_cider]
        if not trials:
            continue
        title, format_spec = LABELS.get(metric, ("D's AUC against them", ".1%"))
        is_percentage = "%" in format_spec
        x_values = [trial.metrics[metric] * (100 if is_percentage else 1) for trial in trials]
        y_values = [100 * trial.metrics["CIDEr"] for trial in trials]
        x_axis = _Axis(x_values, LEFT, RIGHT - _POINT_LABEL_WIDTH)
        y_axis = _Axis(y_values, BOTTOM, TOP)
        points = []
        for trial, x, y in zip(trials, x_values, y_values, strict=True):
            state = "best" if trial.number == search.best else trial.state
            points.append(ScatterPoint(x_axis.project_value(x), y_axis.project_value(y), trial.number, state))
        plots.append(ScatterPlot(title, points, y_axis.build_ticks(), x_axis.build_ticks("%" if is_percentage else "")))
    return plots


def _build_line_chart(title: str, series_by_label: dict[str, _Series]) -> LineChart:
    phase_order = list(PHASES)
    unique_epochs = {key for series in series_by_label.values() for key in series}
    epochs = sorted(unique_epochs, key=lambda key: (phase_order.index(key[0]), key[1]))
    spacing = (RIGHT - LEFT) / len(epochs)
    x_by_epoch = {key: round(LEFT + spacing * (index + 0.5), 1) for index, key in enumerate(epochs)}
    y_axis = _Axis([value for series in series_by_label.values() for value in series.values()], BOTTOM, TOP)

    lines = {
        label: [(x_by_epoch[key], y_axis.project_value(value), f"{value:.3g}") for key, value in series.items()]
        for label, series in series_by_label.items()
    }
    tick_stride = math.ceil(len(epochs) / _MAX_EPOCH_TICKS)
    x_ticks = [Tick(x_by_epoch[phase, epoch], f"{epoch:.3g}") for phase, epoch in epochs[::tick_stride]]
    phase_starts: dict[str, Tick] = {}
    for (phase, _), x in x_by_epoch.items():
        phase_starts.setdefault(phase, Tick(round(x - spacing / 2, 1), PHASES[phase].title))
    return LineChart(title, lines, y_axis.build_ticks(), x_ticks, list(phase_starts.values()))


class _Axis:
    """A linear map from a range that encloses `values` to the coordinates from `start` to `end`."""

    def __init__(self, values: list[float], start: float, end: float) -> None:
        self._tick_values = _compute_tick_values(values)
        self._start = start
        self._end = end

    def project_value(self, value: float) -> float:
        low = self._tick_values[0]
        high = self._tick_values[-1]
        return round(self._start + (self._end - self._start) * (value - low) / (high - low), 1)

    def build_ticks(self, unit: str = "") -> list[Tick]:
        return [Tick(self.project_value(value), f"{value:g}{unit}") for value in self._tick_values]


def _compute_tick_values(values: list[float]) -> list[float]:
    """Return at least two evenly spaced round numbers that enclose `values`."""
    spread = max(values) - min(values) or abs(values[0]) or 1
    power = 10 ** math.floor(math.log10(spread / 4))
    step = next(power * multiple for multiple in (1, 2, 5, 10) if power * multiple >= spread / 4.001)
    first_index = math.floor(min(values) / step)
    last_index = max(first_index + 1, math.ceil(max(values) / step))
    return [step * index for index in range(first_index, last_index + 1)]
