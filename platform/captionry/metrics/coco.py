"""The reported scores, with pycocoevalcap's implementations, names and scale."""

import contextlib
import logging
import shutil
import threading

from pycocoevalcap.meteor.meteor import Meteor

from captionry.metrics.image_statistics import PerImageStatistics, Scores

logger = logging.getLogger(__name__)

_METEOR_STARTUP_TIMEOUT_SECONDS = 120
_METEOR_TIMEOUT_SECONDS_PER_CAPTION = 0.05


def compute_all_scores(statistics: PerImageStatistics, *, meteor: bool = False) -> Scores:
    """Return BLEU, ROUGE-L and CIDEr. `meteor` adds METEOR, unless Java is missing or fails."""
    scores = statistics.compute_scores()
    if meteor:
        scores |= _compute_meteor(statistics)
    return scores


class _Meteor(Meteor):
    def __del__(self) -> None:
        """Do nothing. After a failure, the base class deadlocks here on a lock that was never released."""


def _compute_meteor(statistics: PerImageStatistics) -> Scores:
    if not shutil.which("java"):
        logger.info("Skipping METEOR: it requires Java, and there is no java on PATH.")
        return {}
    logger.info("Computing METEOR in Java")
    timeout = _METEOR_STARTUP_TIMEOUT_SECONDS + _METEOR_TIMEOUT_SECONDS_PER_CAPTION * len(statistics.results)
    try:
        with contextlib.ExitStack() as exit_stack:
            scorer = _Meteor()
            process = exit_stack.enter_context(scorer.meteor_p)
            watchdog = threading.Timer(timeout, process.kill)
            exit_stack.callback(process.kill)
            exit_stack.callback(watchdog.cancel)
            watchdog.start()
            score, _ = scorer.compute_score(statistics.ground_truth, statistics.results)
            return {"METEOR": float(score)}
    except (OSError, ValueError) as error:
        logger.info(f"Skipping METEOR: its Java process failed ({error}).")
        return {}
