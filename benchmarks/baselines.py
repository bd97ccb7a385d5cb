"""What pip installs, used as its documentation shows, in float32. Only the steps are timed: no loading, no validation.

The decoders have the default recipe's size. They are untrained, so their captions are ended for them: samples at the
lengths of the human ones, and beams at the lengths of ours.
"""

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.measure import measure_rate
from benchmarks.workload import Workload
from captionry.pipeline.plan import TrainingPlan
from captionry.text.vocabulary import END, PAD, START, UNKNOWN
from captionry.utils.devices import select_device

WIDTH = 256
LAYERS = 3
HEADS = 4
BATCH_SIZE = 32

Batch = tuple[Tensor, Tensor]  # features [images, vectors, width], captions [images, captions, length]


class TextbookDecoder(nn.Module):
    def __init__(self, plan: TrainingPlan) -> None:
        super().__init__()
        self.projection = nn.Linear(plan.shape.cell_width, WIDTH)
        self.words = nn.Embedding(len(plan.vocabulary), WIDTH)
        self.positions = nn.Embedding(plan.recipe.text.max_length, WIDTH)
        layer = nn.TransformerDecoderLayer(WIDTH, HEADS, 4 * WIDTH, batch_first=True, norm_first=True)
        self.decoder = nn.TransformerDecoder(layer, LAYERS, nn.LayerNorm(WIDTH))
        self.output = nn.Linear(WIDTH, len(plan.vocabulary))
        self.optimizer = torch.optim.AdamW(self.parameters(), 1e-4)

    def forward(self, memory: Tensor, inputs: Tensor) -> Tensor:
        length = inputs.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, inputs.device)
        return self.decoder(self.words(inputs) + self.positions.weight[:length], memory, mask, tgt_is_causal=True)

    def compute_losses(self, features: Tensor, captions: Tensor) -> Tensor:
        """Of each token, [images * captions, length]."""
        memory = self.projection(features).repeat_interleave(captions.shape[1], 0)
        captions = captions.flatten(0, 1)
        logits = self.output(self(memory, functional.pad(captions[:, :-1], (1, 0), value=START)))
        losses = functional.cross_entropy(logits.flatten(0, 1), captions.flatten(), ignore_index=PAD, reduction="none")
        return losses.view_as(captions)

    def train_step(self, loss: Tensor) -> None:
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.parameters(), 1)
        self.optimizer.step()
        loss.item()


@torch.no_grad()
def encode(workload: Workload) -> dict[str, float]:
    import transformers

    directory = workload.resolve_encoder().fetch_directory()
    device = select_device()
    model = transformers.SiglipVisionModel.from_pretrained(directory, dtype=torch.float32).to(device)
    processor = transformers.AutoImageProcessor.from_pretrained(directory)

    def run_step(files: list[str]) -> int:
        inputs = processor([Image.open(file).convert("RGB") for file in files], return_tensors="pt")
        return len(model(**inputs.to(device)).pooler_output.cpu())

    size = 8 if device.type == "cpu" else 64
    files = workload.photo_files(18 * size)
    return {"rate": measure_rate(run_step, [files[start : start + size] for start in range(0, len(files), size)])}


def measure_mle(workload: Workload) -> dict[str, float]:
    plan = workload.build_plan()
    model = TextbookDecoder(plan).to(select_device())

    def run_step(batch: Batch) -> int:
        model.train_step(model.compute_losses(*batch).sum() / (batch[1] != PAD).sum())
        return BATCH_SIZE

    return {"rate": measure_rate(run_step, _build_batches(plan, 30))}


def measure_scst(workload: Workload) -> dict[str, float]:
    """Five samples without gradients, pycocoevalcap's CIDEr, then one pass to learn."""
    plan = workload.build_plan()
    model = TextbookDecoder(plan).to(select_device()).eval()

    def run_step(batch: Batch) -> int:
        features, references = batch
        with torch.no_grad():
            memory = model.projection(features).repeat_interleave(references.shape[1], 0)
            tokens = torch.full((len(memory), 1), START, device=memory.device)
            for reference_ids in references.flatten(0, 1).T:
                drawn = torch.multinomial(model.output(model(memory, tokens)[:, -1]).softmax(-1), 1)[:, 0]
                tokens = torch.cat(
                    [
                        tokens,
                        torch.where((reference_ids == END) | (reference_ids == PAD), reference_ids, drawn)[:, None],
                    ],
                    1,
                )
        samples = tokens[:, 1:].view_as(references)
        rewards = torch.from_numpy(coco_cider(samples, references)).to(memory).view(BATCH_SIZE, -1)
        advantages = rewards - rewards.mean(1, keepdim=True)
        model.train_step((advantages.flatten() * model.compute_losses(features, samples).sum(1)).mean())
        return BATCH_SIZE

    return {"rate": measure_rate(run_step, _build_batches(plan, 10))}


@torch.no_grad()
def measure_beam_search(workload: Workload, lengths: list[int]) -> dict[str, float]:
    """transformers' `generate` on a BART decoder, with its cache, at its best batch size.

    It runs until the longest caption of a batch ends, and is given the `lengths` of ours.
    """
    import transformers

    plan = workload.build_plan()
    device = select_device()
    config = transformers.BartConfig(
        vocab_size=len(plan.vocabulary),
        d_model=WIDTH,
        encoder_layers=0,
        decoder_layers=LAYERS,
        decoder_attention_heads=HEADS,
        decoder_ffn_dim=4 * WIDTH,
    )
    model = transformers.BartForConditionalGeneration(config).to(device).eval()
    projection = nn.Linear(plan.shape.cell_width, WIDTH, device=device)

    def run_step(batch: tuple[Tensor, int]) -> int:
        encoded = transformers.modeling_outputs.BaseModelOutput(projection(batch[0]))
        length = batch[1]
        return len(model.generate(encoder_outputs=encoded, num_beams=3, min_new_tokens=length, max_new_tokens=length))

    def rate_at(size: int) -> float:
        longest = [max(lengths[start : start + size]) for start in range(0, len(lengths), size)]
        batches = zip(_build_batches(plan, len(longest), size), longest, strict=True)
        return measure_rate(run_step, [(features, length) for (features, _), length in batches])

    return {"rate": max(map(rate_at, (16, 32, 128)))}


def measure_reward(workload: Workload) -> dict[str, float]:
    return {"rate": measure_rate(lambda pair: len(coco_cider(*pair)), reward_batches(workload.build_plan(), 40))}


def reward_batches(plan: TrainingPlan, count: int) -> list[tuple[Tensor, Tensor]]:
    """Five captions an image and their references. Three are the image's own, so that there is much to match."""
    references = [captions.cpu() for _, captions in _build_batches(plan, count)]
    return [(torch.cat([batch[:, :3], batch[:, 3:].roll(1, 0)], 1).to(select_device()), batch) for batch in references]


def coco_cider(samples: Tensor, references: Tensor) -> np.ndarray:
    from pycocoevalcap.cider.cider import Cider

    def to_texts(captions: Tensor) -> list[str]:
        return [" ".join(str(token) for token in caption if token != PAD) for caption in captions.tolist()]

    truths = [list(filter(None, to_texts(captions))) for captions in references.cpu()]
    results = {number: [text] for number, text in enumerate(to_texts(samples.flatten(0, 1)))}
    return Cider().compute_score({number: truths[number // samples.shape[1]] for number in results}, results)[1]


def _build_batches(plan: TrainingPlan, count: int, size: int = BATCH_SIZE) -> list[Batch]:
    corpus = plan.splits["train"]
    device = select_device()
    batches = []
    for images in np.random.default_rng(0).integers(len(corpus), size=(count, size)):
        features = corpus.features.read(images)
        captions = corpus.captions.get_padded_batch(images, plan.recipe.text.max_length)
        vectors = torch.cat([features.pooled[:, None], features.grid], 1).float()
        batches.append((vectors.to(device), captions.masked_fill(captions >= len(plan.vocabulary), UNKNOWN).to(device)))
    return batches
