import pytest

from captionry import CaptionryError
from captionry.utils.events import ProgressEvent, ignore_event
from captionry_jobs.runtime.recovery import WorkerLostError, run_with_retries
from captionry_jobs.runtime.resources import Node, Resources


@pytest.mark.parametrize(
    ("nodes", "extraction", "training"),
    [
        ([Node(1, 0)], (1, 1, 0), (1, 1, 0)),
        ([Node(2, 0)], (2, 1, 0), (2, 1, 0)),
        ([Node(64, 0)], (8, 8, 0), (4, 16, 0)),
        ([Node(0, 0), Node(4, 0), Node(8, 0)], (12, 1, 0), (4, 2, 0)),
        ([Node(4, 0), Node(16, 4), Node(8, 1)], (5, 4, 1), (5, 4, 1)),
        ([Node(1, 2)], (2, 0, 1), (2, 0, 1)),
    ],
)
def test_placements_fit_nodes(nodes, extraction, training):
    assert Resources(nodes).plan_extraction(image_count=10_000) == extraction
    assert Resources(nodes).plan_training(None, min_batch_size=32) == training


@pytest.mark.parametrize(
    ("nodes", "requested", "expected"),
    [
        ([Node(2, 0)], (None, None), (1, 2, 0)),
        ([Node(2, 0)], (0.5, None), (4, 0.5, 0)),
        ([Node(0, 0), Node(32, 0), Node(12, 0)], (None, None), (5, 8, 0)),
        ([Node(4, 0), Node(16, 4)], (None, None), (4, 4, 1)),
        ([Node(4, 0), Node(2, 1)], (None, 0.3), (3, 0.66, 0.3)),
        ([Node(4, 0), Node(16, 4)], (4, 0), (5, 4, 0)),
    ],
)
def test_replicas_fit_nodes(nodes, requested, expected):
    assert Resources(nodes).plan_serving(*requested) == expected
    with pytest.raises(CaptionryError, match="No node has room"):
        Resources(nodes).plan_serving(64, None)


def test_single_task_reserves_one_gpu_or_capped_cpus():
    assert Resources([Node(0, 0), Node(64, 0)]).plan_single_task() == (1, 8, 0)
    assert Resources([Node(4, 0), Node(16, 4)]).plan_single_task() == (1, 4, 1)


def test_excess_workers_are_rejected_unless_cluster_can_scale():
    with pytest.raises(CaptionryError, match="needs 3 GPUs, but Ray has 2"):
        Resources([Node(16, 2)]).plan_training(3, min_batch_size=32)
    autoscaling = Resources([Node(16, 2)], autoscaler_nodes=[Node(16, 2)] * 2)
    assert autoscaling.plan_training(3, min_batch_size=32).processes == 3
    with pytest.raises(CaptionryError, match="can grow to 4"):
        autoscaling.plan_training(5, min_batch_size=32)


def test_cluster_scaled_to_zero_requests_gpus_and_scales_with_image_count():
    idle = Resources([Node(4, 0)], autoscaler_nodes=[Node(4, 0), *[Node(16, 2)] * 10])
    assert idle.plan_training(None, min_batch_size=32) == idle.plan_extraction(8000) == (2, 8, 1)
    assert idle.plan_extraction(2_000_000) == (20, 8, 1)


@pytest.mark.parametrize(
    ("nodes", "workers", "trials_per_gpu", "expected"),
    [
        ([Node(2, 0)], 1, 1, (2, (1, 1, 0))),
        ([Node(0, 0), Node(4, 0), Node(4, 0)], 3, 1, (2, (3, 1, 0))),
        ([Node(48, 0)], 1, 1, (12, (1, 4, 0))),
        ([Node(16, 2)], 1, 3, (6, (1, 2, 0.3333))),
        ([Node(16, 4)], 2, 1, (2, (2, 4, 1))),
    ],
)
def test_trials_fill_cluster(nodes, workers, trials_per_gpu, expected):
    assert Resources(nodes).plan_trials(workers, 12, trials_per_gpu) == expected


@pytest.mark.parametrize(
    ("done_counts", "expected_attempts"), [([1, 2, 3, 4, 5, 6], 7), ([5, 5, 5, 5], 3), ([1, 1, 2, 2, 2, 2], 5)]
)
def test_retries_continue_while_attempts_make_progress(done_counts, expected_attempts):
    attempt_count = 0

    def attempt(progress):
        nonlocal attempt_count
        attempt_count += 1
        if attempt_count <= len(done_counts):
            progress(ProgressEvent("work", done_counts[attempt_count - 1], 10))
            raise WorkerLostError("It died.")

    if expected_attempts > len(done_counts):
        run_with_retries(attempt, ignore_event)
    else:
        with pytest.raises(CaptionryError, match=r"It died\. 3 consecutive attempts"):
            run_with_retries(attempt, ignore_event)
    assert attempt_count == expected_attempts
