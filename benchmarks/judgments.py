"""How well the scores and the discriminators agree with people: Flickr8k's expert ratings (Hodosh et al. 2013)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from benchmarks.measure import Table
from benchmarks.ratios import train
from benchmarks.workload import Overrides, Workload
from captionry.data import Example
from captionry.encoders.text_encoder import TextEncoder
from captionry.inference.retrieval import Retrieval
from captionry.metrics.image_statistics import PerImageStatistics
from captionry.text.tokenized import TokenizedCaptions

_RESAMPLES = 200
_BATCH_SIZE = 256


@dataclass(frozen=True)
class RatedPairs:
    images: np.ndarray  # [pairs]: positions in the test split
    captions: list[str]
    references: list[list[str]]  # the image's captions, without the rated one
    ratings: np.ndarray  # [pairs, raters]

    @classmethod
    def parse(cls, text: str, examples: Sequence[Example]) -> "RatedPairs":
        """Each line has an image, a caption as `image#number`, and its ratings."""
        indices = {e.image: index for index, e in enumerate(examples)}
        rows = [r.split() for r in text.splitlines()]
        images = [indices[row[0]] for row in rows]
        captions = [examples[indices[name]].captions[int(n)] for name, n in (row[1].split("#") for row in rows)]
        references = [
            [t for t in examples[i].captions if t != rated_caption]
            for i, rated_caption in zip(images, captions, strict=True)
        ]
        return cls(np.array(images), captions, references, np.array([row[2:] for row in rows], int))

    def compute_tau(self, scores: np.ndarray, pairs: np.ndarray | slice = slice(None)) -> float:
        """Kendall's tau-c, with each rating as an observation of its own."""
        from scipy import stats  # the suites for a GPU machine do without it

        repeated = scores[pairs].repeat(self.ratings.shape[1])
        return float(stats.kendalltau(repeated, self.ratings[pairs].ravel(), variant="c").statistic)

    def compute_interval(self, scores: np.ndarray) -> np.ndarray:
        """95%, by a bootstrap over images."""
        groups = [np.flatnonzero(self.images == image) for image in np.unique(self.images)]
        resamples = np.random.default_rng(0).integers(len(groups), size=(_RESAMPLES, len(groups)))
        taus = [self.compute_tau(scores, np.concatenate([groups[group] for group in drawn])) for drawn in resamples]
        return np.quantile(taus, (0.025, 0.975))


def measure_agreement(workload: Workload) -> Table:
    if not (workload.real_data and workload.ratings):
        raise SystemExit("judgments needs --data and --ratings.")
    rated = RatedPairs.parse(workload.ratings.read_text(), workload.read_dataset(workload.real_data).split("test"))
    scores = {
        "SigLIP's similarity": _score_with_siglip(workload, rated),
        "CIDEr": PerImageStatistics(rated.captions, rated.references).cider,
    }
    scores |= {f"D, {kind}": _discriminator(workload, rated, kind) for kind in ("rnn", "cnn")}
    yield f"Score, of {len(rated.captions):,} pairs", "Kendall's tau-c x100", "95% interval"
    for name, values in scores.items():
        yield (
            name,
            f"{100 * rated.compute_tau(values):.1f}",
            "{:.1f} to {:.1f}".format(*100 * rated.compute_interval(values)),
        )


def _score_with_siglip(workload: Workload, rated: RatedPairs) -> np.ndarray:
    spec = workload.resolve_encoder()
    text_tower = TextEncoder.resolve(spec.name, spec.revision, "encoder.name")
    retrieval = Retrieval(text_tower, workload.build_plan().splits["test"].features)
    return (retrieval.encode(rated.captions) * retrieval.images[rated.images]).sum(1).numpy()


@torch.no_grad()
def _discriminator(workload: Workload, rated: RatedPairs, kind: str) -> np.ndarray:
    """As the default recipe pre-trains it. It sees each caption without its unknown words, as in training."""
    settings: Overrides = {"discriminator.kind": kind, "evaluation.meteor": False}
    train(workload, "discriminator", settings)
    plan = workload.build_plan(settings)
    logits = []
    discriminator = plan.load_discriminator()
    captions = TokenizedCaptions([[c] for c in rated.captions], plan.vocabulary)
    for pairs in np.array_split(np.arange(len(captions)), -(-len(captions) // _BATCH_SIZE)):
        tokens = captions.sample_in_vocabulary(pairs, 1, plan.recipe.text.max_length, np.random.default_rng(0))
        logits.append(discriminator(plan.splits["test"].features.read(rated.images[pairs]), tokens)[:, 0])
    return torch.cat(logits).numpy()
