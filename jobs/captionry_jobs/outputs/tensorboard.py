"""TensorBoard logs, written by the driver so that the output directory need not be shared with the workers."""

import tempfile
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from captionry.storage.paths import Location
from captionry.training.callbacks import MetricsEvent, TrainerCallback, ValidationEvent


class TensorBoardCallback(TrainerCallback):
    """Writes one TensorBoard run for each phase."""

    def __init__(self, directory: Location) -> None:
        self._directory = directory
        # An object store cannot append, so the logs are written locally and uploaded after each validation.
        self._staging = tempfile.TemporaryDirectory() if directory.scheme else None
        self._local_directory = Location.from_uri(self._staging.name) if self._staging else directory
        self._writers: dict[str, SummaryWriter] = {}

    def on_metrics(self, event: MetricsEvent) -> None:
        if event.phase not in self._writers:
            # `purge_step` hides what an interrupted run logged after its last checkpoint.
            log_directory = (self._local_directory / event.phase).path
            self._writers[event.phase] = SummaryWriter(log_directory, purge_step=event.step, flush_secs=10)
        for name, value in event.values.items():
            self._writers[event.phase].add_scalar(name, value, event.step)

    def on_validation(self, event: ValidationEvent) -> None:
        if event.phase in self._writers:
            self._upload_logs(event.phase)

    def add_history(self, phase: str, history: list[dict[str, Any]]) -> None:
        """Log the validations of a phase that another run trained, unless this object has logged the phase."""
        if phase not in self._writers:
            for row in history:
                values = {f"{split}/{name}": value for split in ("train", "val") for name, value in row[split].items()}
                self.on_metrics(MetricsEvent(phase, row["step"], values))

    def close(self) -> None:
        for phase, writer in self._writers.items():
            self._upload_logs(phase)
            writer.close()
        if self._staging:
            self._staging.cleanup()

    def _upload_logs(self, phase: str) -> None:
        if self._staging:
            self._writers[phase].flush()
            for name in (self._local_directory / phase).list_files():
                content = (self._local_directory / phase / name).read_bytes()
                (self._directory / phase / name).write_bytes(content)
