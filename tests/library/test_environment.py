import gymnasium
import pytest
import torch
from gymnasium.utils.env_checker import check_env

from captionry import CaptionryError
from captionry.environment import CaptionEnvironment
from captionry.metrics.token_scores import CiderD
from support.factories import build_toy_data, build_toy_plan, train_plan


def run_episode(environment, caption, image_index=1):
    environment.reset(options={"image": image_index})
    return [environment.step(environment.words.index(word)) for word in [*caption.split(), ""]]


def test_terminal_reward_equals_gan_phase_reward(tmp_path):
    plan = train_plan(tmp_path, {"gan.lambda": 0.3})
    environment = CaptionEnvironment(plan)
    train_split = plan.splits["train"]
    caption = build_toy_data(plan.store)[0].split("train")[1].captions[0]
    *steps, (observation, reward, terminated, _, info) = run_episode(environment, caption)
    assert {step[1:4] for step in steps} == {(0, False, False)}
    assert " ".join(environment.words[action] for action in observation["words"]).strip() == info["caption"] == caption

    references = train_split.captions.get_padded_batch(torch.tensor([1]).numpy())
    cider = CiderD(train_split.captions.iterate_batches())(references[:, :1], references)
    probability = plan.load_discriminator()(train_split.features.read([1]), references[:, :1]).sigmoid()
    assert terminated
    assert reward == pytest.approx((0.3 * probability + 0.7 * cider).item(), rel=1e-5)
    assert run_episode(environment, "a a")[-1][1] < reward


def test_environment_passes_gymnasium_checker_and_enforces_limits(tmp_path):
    environment = CaptionEnvironment(build_toy_plan(tmp_path, {"gan.lambda": 0, "gan.reward": "bleu"}))
    check_env(environment, skip_render_check=True)
    assert run_episode(environment, "")[-1][1:3] == (pytest.approx(0, abs=1e-3), True)
    environment.reset()
    with pytest.raises(gymnasium.error.InvalidAction):
        environment.step(len(environment.words))
    assert [environment.step(1)[2] for _ in range(12)] == [False] * 11 + [True]
    with pytest.raises(gymnasium.error.ResetNeeded):
        environment.step(1)
    with pytest.raises(CaptionryError, match="no image 50"):
        environment.reset(options={"image": 50})


def test_missing_discriminator_is_rejected(tmp_path):
    with pytest.raises(CaptionryError, match="no discriminator"):
        CaptionEnvironment(build_toy_plan(tmp_path))
