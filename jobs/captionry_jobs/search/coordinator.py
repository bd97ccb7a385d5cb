"""The actor that holds the state shared by a search's running trials."""

from captionry.search.state import Trial


class TrialCoordinator:
    """Passes each trial its record, and locks stages so that concurrent trials do not both train one.

    Its keys are Tune's trial ids, so a trial that is promoted immediately waits for its previous workers to exit.
    """

    def __init__(self) -> None:
        self._assigned_trials: dict[str, Trial] = {}
        self._locked_stages: dict[str, set[str]] = {}

    def assign_trial(self, tune_id: str, trial: Trial) -> None:
        self._assigned_trials[tune_id] = trial

    def pop_trial(self, tune_id: str) -> Trial | None:
        """Return the record that the driver assigned to `tune_id`, or None if it has not arrived yet."""
        return self._assigned_trials.pop(tune_id, None)

    def try_lock_stages(self, tune_id: str, stage_keys: set[str]) -> bool:
        """Lock all of `stage_keys` and return True, unless another trial has locked one of them."""
        if any(stage_keys & locked for holder, locked in self._locked_stages.items() if holder != tune_id):
            return False
        self._locked_stages[tune_id] = stage_keys
        return True

    def unlock_stages(self, tune_id: str) -> None:
        self._locked_stages.pop(tune_id, None)
