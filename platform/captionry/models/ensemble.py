"""A decoder that averages the next-token distributions of several generators."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from captionry.encoders.features import Features
from captionry.models.base import Context, Decoder, Generator, RerankCandidates, State
from captionry.text.subwords import Subwords
from captionry.text.vocabulary import FIRST_WORD, UNKNOWN, Vocabulary
from captionry.utils.errors import CaptionryError

_MIN_PROBABILITY = torch.finfo(torch.float32).tiny


class _Member(nn.Module):
    """A generator and its id mappings. A word outside its vocabulary is UNKNOWN as input, and has probability 0."""

    member_ids: Tensor  # [ensemble vocabulary]: the member's id for each ensemble id
    ensemble_ids: Tensor  # [member vocabulary]: the ensemble's id for each member id

    def __init__(self, generator: Generator, vocabulary: Vocabulary, ensemble_vocabulary: Vocabulary) -> None:
        super().__init__()
        self.generator = generator
        # The member's number of tensors in the ensemble's flat context and state. Both are constant after first use.
        self.context_length = 0
        self.state_length = 0
        self.register_buffer("member_ids", _build_id_mapping(ensemble_vocabulary, vocabulary))
        self.register_buffer("ensemble_ids", _build_id_mapping(vocabulary, ensemble_vocabulary))


class EnsembleDecoder(Decoder):
    """Decodes over the union of the members' vocabularies. Its context and state concatenate those of the members."""

    def __init__(
        self, members: list[tuple[Generator, Vocabulary]], split_features: Callable[[Features], list[Features]]
    ) -> None:
        """`split_features` maps the ensemble's features to one `Features` per member."""
        super().__init__()
        self.vocabulary = merge_vocabularies([vocabulary for _, vocabulary in members])
        self._members = [_Member(generator, vocabulary, self.vocabulary) for generator, vocabulary in members]
        self.members = nn.ModuleList(self._members)  # registers the submodules; `_members` keeps their static type
        self._split_features = split_features

    def encode_inputs(self, features: Features) -> Context:
        inputs = zip(self._members, self._split_features(features), strict=True)
        contexts = [member.generator.encode_inputs(member_features) for member, member_features in inputs]
        return self._concatenate_contexts(contexts)

    def get_rerank_candidates(self, features: Features) -> RerankCandidates | None:
        """Combine the members' candidate contexts. The first member that supports reranking scores the captions."""
        inputs = list(zip(self._members, self._split_features(features), strict=True))
        all_candidates = [member.generator.get_rerank_candidates(member_features) for member, member_features in inputs]
        rerankers = [
            (member, candidates) for member, candidates in zip(self._members, all_candidates, strict=True) if candidates
        ]
        if not rerankers:
            return None
        reranker, reranker_candidates = rerankers[0]

        # A member with fewer contexts than the reranker repeats them.
        context_cycles = []
        for (member, member_features), candidates in zip(inputs, all_candidates, strict=True):
            member_contexts = candidates.contexts if candidates else [member.generator.encode_inputs(member_features)]
            context_cycles.append(itertools.cycle(member_contexts))
        contexts = [
            self._concatenate_contexts([next(cycle) for cycle in context_cycles]) for _ in reranker_candidates.contexts
        ]

        def score_captions(captions: Tensor) -> Tensor:
            return reranker_candidates.score_captions(reranker.member_ids[captions])

        return RerankCandidates(contexts, score_captions)

    def decode_step(self, context: Context, state: State, tokens: Tensor) -> tuple[Tensor, State]:
        probabilities = torch.zeros(*tokens.shape, len(self.vocabulary), device=tokens.device)
        context_tensors = iter(context)
        state_tensors = iter(state)
        next_state: State = []
        for member in self._members:
            member_context = list(itertools.islice(context_tensors, member.context_length))
            member_state = list(itertools.islice(state_tensors, member.state_length))
            logits, member_state = member.generator.decode_step(member_context, member_state, member.member_ids[tokens])
            probabilities.index_add_(-1, member.ensemble_ids, logits.float().softmax(-1), alpha=1 / len(self._members))
            member.state_length = len(member_state)
            next_state += member_state
        return probabilities.clamp_(min=_MIN_PROBABILITY).log_(), next_state

    def _concatenate_contexts(self, contexts: list[Context]) -> Context:
        """Flatten one context per member, and record their lengths for `decode_step`."""
        for member, context in zip(self._members, contexts, strict=True):
            member.context_length = len(context)
        return list(itertools.chain.from_iterable(contexts))


def merge_vocabularies(vocabularies: list[Vocabulary]) -> Vocabulary:
    """Return the union of `vocabularies`, in order of first occurrence."""
    first = vocabularies[0]
    has_subwords = any(isinstance(vocabulary, Subwords) for vocabulary in vocabularies)
    if has_subwords and any(vocabulary.words != first.words for vocabulary in vocabularies):
        sizes = [len(vocabulary) for vocabulary in vocabularies]
        raise CaptionryError(
            "An ensemble with text.vocabulary=subwords requires one vocabulary for all members; got different "
            f"vocabularies of sizes {sizes}. Train the members on the same captions with the same `text` settings."
        )
    words = dict.fromkeys(word for vocabulary in vocabularies for word in vocabulary.words)
    return type(first)(list(words))


def _build_id_mapping(source: Vocabulary, target: Vocabulary) -> Tensor:
    """Return the id in `target`, or UNKNOWN, for each id in `source`. Special tokens keep their ids."""
    target_ids = target.get_ids_by_token()
    word_ids = [target_ids.get(word, UNKNOWN) for word in source.words]
    return torch.tensor([*range(FIRST_WORD), *word_ids])
