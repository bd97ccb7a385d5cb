"""The typed content of report.json, which docs/formats.md describes. This module does not import PyTorch.

Field names and their order are those of the file. A field with a default is missing from some version 1 reports.
"""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

FORMAT_VERSION = 1

Number = int | float  # a plain `float` field would write the epoch 3 back as 3.0
Metrics = dict[str, Number]
Scores = dict[str, float]  # with the names and scale of pycocoevalcap
Interval = list[float]  # the lower and the upper bound


class ReportModel(BaseModel):
    """A part of a report. Unknown keys are kept, so a new phase can store additional results."""

    model_config = ConfigDict(extra="allow", frozen=True, serialize_by_alias=True, defer_build=True)

    def to_dict(self) -> dict[str, Any]:
        """Return the content as plain values, with exactly the keys that this object was created from."""
        return self.model_dump(exclude_unset=True)


class SelectedModel(ReportModel):
    phase: str
    epoch: Number | None  # None for an ensemble


class MemberSummary(ReportModel):
    seed: int
    phase: str
    epoch: Number
    CIDEr: float
    uses_training_frequencies: bool = False
    seconds: float


class CaptionDetails(ReportModel):
    intervals: dict[str, Interval]  # by metric
    qualities: Metrics  # the caption statistics


class HumanBaseline(ReportModel):
    """The first reference of each image, scored against the image's other references."""

    images: int
    scores: Scores
    intervals: dict[str, Interval]
    qualities: Metrics


class SplitDetails(CaptionDetails):
    human: HumanBaseline | None
    references: str  # a hash; scores are comparable only if it is equal


class PairedTest(ReportModel):
    first: float
    second: float
    difference: float
    interval: Interval
    p: float


class ConfidenceResult(ReportModel):
    images: int
    AUC: float | None


class HistoryRow(ReportModel):
    """One validation, and the mean training metrics since the previous one."""

    epoch: Number
    step: int
    train: Metrics
    val: Metrics


class PhaseResult(ReportModel):
    best_epoch: Number
    seconds: float
    history: list[HistoryRow]


class GuidanceResult(ReportModel):
    seconds: float


class GalleryExample(ReportModel):
    group: str  # "best", "worst" or "random"
    image: str
    CIDEr: float
    captions: dict[str, str]  # by phase
    references: list[str]


class SplitCounts(ReportModel):
    images: int
    captions: int


class SkippedImage(ReportModel):
    image: str
    reason: str


class DataSummary(ReportModel):
    source: str
    layout: str
    splits: dict[str, SplitCounts]
    validates_on_train: bool = False
    notes: list[str]
    skipped_counts: dict[str, int]  # by reason
    skipped: list[SkippedImage]


class TrialSummary(ReportModel):
    number: int
    settings: dict[str, Any]
    state: str
    error: str | None
    curve: list[list[Number]]  # pairs of an epoch and the objective's value
    metrics: Metrics = Field(alias="figures")
    trained: dict[str, float]  # seconds, by stage key


class SearchSummary(ReportModel):
    objective: str
    sign: int
    trials: list[TrialSummary]
    shared: dict[str, float]  # seconds, by the key of each stage that was trained before the trials
    concurrent: int
    seconds: float
    trial_seconds: float
    small_split_images: int | None = None
    uses_training_frequencies: bool = False
    best: int  # the number of the selected trial
    times_trained: dict[str, int]  # by phase
    training_seconds: float


class Report(ReportModel):
    format_version: int
    captionry: str  # the version of the package
    selected: SelectedModel
    members: list[MemberSummary]
    scores: dict[str, Scores]  # of the selected model, by split
    details: dict[str, SplitDetails]  # of the selected model, by split
    validation: dict[str, dict[str, Scores]]  # by phase, then by decoding method
    validation_details: dict[str, CaptionDetails]  # by phase, with the recipe's decoding
    gan_effect: dict[str, PairedTest] | None  # by metric
    confidence: ConfidenceResult | None = None
    phases: dict[str, PhaseResult]
    guidance: dict[str, GuidanceResult]
    vocabulary: dict[str, Any]
    encoder: dict[str, Any]
    recipe: dict[str, Any]  # not a `Recipe`: a report must open even if its generator is not registered
    examples: list[GalleryExample]
    data: DataSummary
    search: SearchSummary | None = None
    seconds: float | None = None  # the duration of the command; set when the report is published
