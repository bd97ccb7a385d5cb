"""The registry of the reward terms that `gan.reward` can name. `captionry.rewards.base` defines their protocols."""

from captionry.config.entry_points import EntryPoint

REWARD_TERMS: dict[str, EntryPoint] = {
    "cider": "captionry.rewards.terms:CiderTerm",
    "bleu": "captionry.rewards.terms:BleuTerm",
}


def register_reward(name: str, entry_point: EntryPoint) -> None:
    """Register a `RewardTerm` subclass or a `RewardFunction` in this process.

    Cache keys contain `name` but not the code, so a term whose values change needs a new name.
    """
    if name in REWARD_TERMS:
        raise ValueError(f"A reward term named '{name}' is already registered.")
    REWARD_TERMS[name] = entry_point
