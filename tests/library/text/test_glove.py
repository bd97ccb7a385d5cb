import numpy as np
import pytest
import torch

from captionry import CaptionryError
from captionry.bundle import Bundle
from captionry.data import read_captions
from captionry.recipe import load_recipe
from captionry.storage.paths import Location
from captionry.text.glove import read_glove
from captionry.text.lexicon import Lexicon
from captionry.text.vocabulary import Vocabulary
from support.factories import build_bundle, build_toy_plan, train_plan

VOCABULARY = Vocabulary(["cat", "zebra", "at", "dog"])
GLOVE_TEXT = 'the 0.5 1 2\ndog -1 0.25 3e-2\n" 1 1 1\ncat 4 5 6\n'


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (GLOVE_TEXT, "utf-8"),
        (GLOVE_TEXT[12:], "utf-8-sig"),
        (GLOVE_TEXT.replace("\n", "\r\n"), "utf-16"),
        ("4 3\n" + GLOVE_TEXT.replace("\n", " \n\n"), "utf-8"),
        (GLOVE_TEXT.replace(" ", "\t"), "utf-8"),
        (GLOVE_TEXT + "at name@example.com 7 8 9\ncat 0 0 0", "utf-8"),
    ],
)
def test_reads_any_encoding_separator_and_header(tmp_path, text, encoding):
    (tmp_path / "glove.txt").write_bytes(text.encode(encoding))
    vectors = read_glove(tmp_path / "glove.txt", VOCABULARY)
    assert vectors.ids.tolist() == [4, 7]
    np.testing.assert_allclose(vectors.values, [[4, 5, 6], [-1, 0.25, 0.03]])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("glove.txt", GLOVE_TEXT[:-3], "line 4: expected a word and 3 numbers"),
        ("glove.txt", GLOVE_TEXT.replace("0.25", "0,25"), "line 2"),
        ("glove.txt", GLOVE_TEXT.replace("0.25", "nan"), "line 2"),
        ("glove.txt", "<html> <body> Not found", "line 1"),
        ("glove.txt", "chien 1 2 3", "none of the vocabulary's words"),
        ("glove.txt", "", "contains no word vectors"),
        ("glove.6B.zip", "PK", "Unpack it"),
    ],
)
def test_invalid_file_raises_with_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(CaptionryError, match=message):
        read_glove(tmp_path / name, VOCABULARY)


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("kind", ["rnn", "transformer"])
def test_frozen_vectors_are_unchanged_while_other_embeddings_train(tmp_path, kind, frozen):
    (tmp_path / "glove.txt").write_text(GLOVE_TEXT)
    overrides = {"generator.kind": kind, "text.glove": str(tmp_path / "glove.txt"), "text.freeze_glove": frozen}
    plan = train_plan(tmp_path, overrides)
    before = plan.load_generator("mle")
    after = plan.load_generator("gan")
    embedding = after.get_parameter(after.embedding_name)
    ids = plan.vocabulary.get_ids_by_token()
    actual = embedding[ids["cat"]] * after.embedding_scale
    expected = torch.tensor([4.0, 5, 6] + [0] * 29)
    assert torch.allclose(actual, expected) == frozen
    torch.testing.assert_close(actual, expected, atol=0.5, rtol=0)
    assert not torch.equal(embedding[ids["horse"]], before.get_parameter(before.embedding_name)[ids["horse"]])

    build_bundle(plan).save(Location.from_uri(tmp_path / "model"))
    (tmp_path / "glove.txt").write_text(GLOVE_TEXT.replace("cat 4", "cat 3"))
    assert not build_toy_plan(tmp_path, overrides).phases["mle"].is_done()
    (tmp_path / "glove.txt").unlink()
    assert Bundle.load(tmp_path).vocabulary.words == plan.vocabulary.words


def test_missing_or_too_wide_vectors_raise_with_setting_to_change(tmp_path):
    with pytest.raises(CaptionryError, match=r"nlp\.stanford\.edu.*text\.glove="):
        build_toy_plan(tmp_path, {"text.require_glove": load_recipe("merge-glove").text.require_glove})
    (tmp_path / "glove.txt").write_text("dog" + " 1" * 33)
    with pytest.raises(CaptionryError, match=r"33 numbers a word.*generator\.word_width"):
        build_toy_plan(tmp_path, {"generator.kind": "rnn", "text.glove": str(tmp_path / "glove.txt")})


def test_glove_coverage_of_flickr8k(real_data):
    recipe = load_recipe("merge-glove", {"text.glove": str(next((real_data / "glove").glob("*.txt")))})
    lexicon = Lexicon.build(read_captions(real_data / "flickr8k", recipe.data).iterate_training_captions(), recipe.text)
    assert lexicon.glove.values.shape[1] == 100
    assert lexicon.summary["glove"]["coverage"] == pytest.approx(0.74, abs=0.02)
