"""The driver's side of a search: selecting the next trial, and saving the search state."""

import logging
import math
import time
from collections import deque

from captionry.report.formatting import format_metric
from captionry.search.asha import AshaScheduler
from captionry.search.sampler import propose_settings
from captionry.search.space import Space
from captionry.search.state import SearchState, Trial
from captionry.training.callbacks import TrainerCallback
from captionry_jobs.outputs.run_directory import SEARCH_STATE_FILE, TRIALS_FILE, RunDirectory

logger = logging.getLogger(__name__)


class SearchController:
    """Decides which trial runs next, and records each trial's results. It does not depend on Ray."""

    def __init__(
        self, space: Space, state: SearchState, directory: RunDirectory, start_time: float, callback: TrainerCallback
    ) -> None:
        """`start_time` is the command's start by `time.monotonic`. `callback` receives the metrics of all trials."""
        self.space = space
        self.state = state
        self.callback = callback
        self._directory = directory
        self._trials_to_resume = deque(trial for trial in state.trials if trial.is_open)
        early_stopping = space.search.early_stopping
        self._scheduler = AshaScheduler(state, early_stopping) if early_stopping else None
        distinct_settings_count = space.size or math.inf
        if not space.contains(space.get_base_settings()):
            distinct_settings_count += 1
        self._max_trials = min(space.search.max_trials or math.inf, distinct_settings_count)
        self._last_save_time = start_time
        self._is_timing_trials = False

    def has_work(self) -> bool:
        if self._trials_to_resume and self._trials_to_resume[0].number == 0:  # trial 0 ignores the time budget
            return True
        if self.is_out_of_time():
            return False
        return bool(self._trials_to_resume or self._can_add_trial() or self._select_promotion())

    def count_remaining_trials(self) -> float:
        """Return an upper bound on the number of trials that this command can run. It may be infinite."""
        promotions = self._scheduler.list_promotions() if self._scheduler else []
        new_trial_count = max(0, self._max_trials - len(self.state.trials))
        return len(self._trials_to_resume) + len(promotions) + new_trial_count

    def is_out_of_time(self) -> bool:
        unsaved_seconds = time.monotonic() - self._last_save_time if self._is_timing_trials else 0
        return self.state.trial_seconds + unsaved_seconds >= 60 * (self.space.search.minutes or math.inf)

    def start_next_trial(self) -> Trial | None:
        """Start and return a resumed, promoted or new trial, in that order of priority."""
        if not self.has_work():
            return None
        trial = self._trials_to_resume.popleft() if self._trials_to_resume else self._select_promotion()
        if trial:
            trial.state = "unfinished"
            trial.error = None
        else:
            trial = Trial(number=len(self.state.trials), settings=propose_settings(self.space, self.state) or {})
            self.state.trials.append(trial)
        self._save_state()
        self._is_timing_trials = True
        settings = " ".join(f"{key}={value}" for key, value in trial.settings.items() if value is not None)
        logger.info(f"Trial {trial.number} {'resumes' if trial.curve else 'starts'}: {settings}")
        return trial

    def record(self, trial: Trial) -> None:
        """Save `trial`. At a rung, set its state to "stopped", unless it is trial 0 or the next to be promoted."""
        previous = self.state.trials[trial.number]
        self.state.trials[trial.number] = trial
        scheduler = self._scheduler
        has_reached_rung = scheduler and scheduler.count_rungs(trial) > scheduler.count_rungs(previous)
        if has_reached_rung and trial.number != 0 and trial.state == "unfinished":
            trial.state = "stopped"
            if not self._trials_to_resume and self._select_promotion() is trial:
                trial.state = "unfinished"
        self._save_state()
        objective = self.state.objective
        score = f"{objective} {format_metric(objective, trial.figures.get(objective))}"
        if trial.state != "unfinished":
            outcome = "is invalid" if trial.state == "invalid" else trial.state
            logger.info(f"Trial {trial.number} {outcome}: {trial.error or score}")
        elif trial.curve != previous.curve:
            logger.info(f"Trial {trial.number}, epoch {trial.curve[-1][0]:.4g}: {score}")

    def record_shared_stage(self, stage_key: str, seconds: float) -> None:
        self.state.shared[stage_key] = seconds
        self._save_state()

    def stop_trial_timer(self) -> None:
        """Save the elapsed time. Time after this call does not count against the trials' budget."""
        self._save_state()
        self._is_timing_trials = False

    def _can_add_trial(self) -> bool:
        return len(self.state.trials) < self._max_trials and propose_settings(self.space, self.state) is not None

    def _select_promotion(self) -> Trial | None:
        """Return the stopped trial to promote before any new trial starts, if there is one.

        A full rung ranks trials most reliably, so new trials and lower rungs have priority. Under a time budget,
        higher rungs have priority instead, since only a finished trial can be selected.
        """
        if self._scheduler is None:
            return None
        promotions = self._scheduler.list_promotions()
        if not promotions:
            return None
        if self.space.search.minutes:
            return max(promotions, key=self._scheduler.count_rungs)
        return None if self._can_add_trial() else promotions[0]

    def _save_state(self) -> None:
        now = time.monotonic()
        elapsed_seconds = now - self._last_save_time
        self._last_save_time = now
        self.state.seconds += elapsed_seconds
        if self._is_timing_trials:
            self.state.trial_seconds += elapsed_seconds
        self._directory.check_held()
        (self._directory.live_directory / SEARCH_STATE_FILE).write_json(self.state.model_dump())
        (self._directory.live_directory / TRIALS_FILE).write_bytes(self.state.format_csv())
