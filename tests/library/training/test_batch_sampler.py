import pytest

from captionry.text.vocabulary import PAD
from captionry.training.distributed import DistributedContext
from captionry.training.sampler import BatchSampler
from support.factories import CPU, build_toy_plan


def list_batches(split, batch_size, epochs, rank=0, world_size=1):
    sampler = BatchSampler(split, batch_size, epochs, [0], DistributedContext(CPU, rank, world_size))
    return list(sampler.iterate_from(0))


@pytest.mark.parametrize("world_size", [1, 3])
def test_each_epoch_assigns_each_image_to_exactly_one_worker(tmp_path, world_size):
    split = build_toy_plan(tmp_path).splits["train"]
    batches_by_rank = [list_batches(split, 11, 2, rank, world_size) for rank in range(world_size)]
    order = []
    for step_batches in zip(*batches_by_rank, strict=True):
        for batch in step_batches:
            order.extend(batch.images[batch.local_slice])
    assert sorted(order[:50]) == sorted(order[50:]) == list(range(50))
    assert order[:50] != order[50:]
    assert order == [image for batch in list_batches(split, 11, 2) for image in batch.images]


def test_token_counts_are_balanced_between_two_workers(tmp_path):
    split = build_toy_plan(tmp_path).splits["train"]
    for batch in list_batches(split, 50, 20, world_size=2):
        token_counts = (split.captions.get_padded_batch(batch.images) != PAD).sum((1, 2))
        assert token_counts[batch.local_slice].sum() / token_counts.sum() == pytest.approx(0.5, abs=0.02)
