import numpy as np

from captionry.text.tokenized import TokenizedCaptions
from captionry.text.vocabulary import END, FIRST_WORD, PAD, UNKNOWN, Vocabulary

A, DOG, YAK, GNU = range(FIRST_WORD, FIRST_WORD + 4)
CAPTIONS = TokenizedCaptions([["A dog.", "a yak"], ["a gnu dog dog"]], Vocabulary(["a", "dog"]))
IMAGE_INDICES = np.arange(2)


def test_truncated_caption_has_no_end_and_unknown_words_have_distinct_ids():
    assert CAPTIONS.get_padded_batch(IMAGE_INDICES, max_length=3).tolist() == [
        [[A, DOG, END], [A, YAK, END]],
        [[A, GNU, DOG], [PAD] * 3],
    ]


def test_targets_are_sampled_from_all_captions_of_an_image():
    samples = [
        CAPTIONS.sample_targets(IMAGE_INDICES, 1, 3, np.random.default_rng(seed))[:, 0].tolist() for seed in range(20)
    ]
    assert {tuple(first) for first, _ in samples} == {(A, DOG, END), (A, UNKNOWN, END)}
    assert {tuple(second) for _, second in samples} == {(A, UNKNOWN, DOG)}


def test_discriminator_references_contain_no_unknown_word():
    references = CAPTIONS.sample_in_vocabulary(IMAGE_INDICES, 3, 9, np.random.default_rng(0))
    assert references.tolist() == [[[A, DOG, END, PAD, PAD]] * 3, [[A, DOG, DOG, END, PAD]] * 3]
