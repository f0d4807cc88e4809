"""Hugging Face classifiers as they are, with random weights."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from PIL import Image

import dubito
from dubito import Config, DubitoWarning, InputError

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghij"]


@pytest.fixture(scope="module")
def reviews():
    """The module, its tokenizer, some sentences, and the module's own labels for them."""
    sizes = {"vocab_size": 15, "dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 2}
    config = transformers.DistilBertConfig(
        id2label={0: "SOUR", 1: "NICE"}, max_position_embeddings=24, initializer_range=0.5, **sizes
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = transformers.DistilBertForSequenceClassification(config).eval()
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(WORDS)})
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(WORDS[5:], rng.integers(2, 9))) for _ in range(120)]
    odds = module(**encoded(tokenizer, texts)).logits.diff()[:, 0].detach()
    module.classifier.bias.data[1] -= odds.quantile(0.5)
    return module, tokenizer, texts, np.where(odds > odds.quantile(0.5), "nice", "sour")


def encoded(tokenizer, texts, **padding):
    padding = padding or {"padding": True}
    return tokenizer(texts, return_tensors="pt", return_token_type_ids=False, **padding)


def check_export(model, tokenizer, texts, path):
    """Padding to any length changes nothing."""
    model.export_onnx(path)
    session, expected = onnxruntime.InferenceSession(path), model.assess(texts[:4])
    for length in (10, 17, 24):
        batch = encoded(tokenizer, texts[:4], padding="max_length", max_length=length)
        found = session.run(
            ["confidence", "novelty_score"], {k: x.numpy() for k, x in batch.items()}
        )
        np.testing.assert_allclose(found, expected[["confidence", "novelty_score"]].T, atol=1e-4)


def test_a_text_classifier_takes_sentences_and_keeps_its_labels(reviews, tmp_path):
    module, tokenizer, texts, y = reviews
    table = pd.DataFrame({"review": texts, "stars": 3})
    model = dubito.wrap(module, table["review"], y, tokenizer=tokenizer, random_state=0)
    model.save(tmp_path / "model.dubito")
    loaded = dubito.load(tmp_path / "model.dubito")
    for rows in (texts, table, encoded(tokenizer, texts)):
        assert loaded.predict(rows).tolist() == y.tolist()
    check_export(loaded, tokenizer, texts, tmp_path / "model.onnx")
    with pytest.warns(DubitoWarning, match="reads 24 tokens"):
        loaded.predict("a " * 30)
    with pytest.raises(InputError, match="length 30, and the network takes 1 to 24"):
        loaded.predict(encoded(tokenizer, ["a " * 28]))
    with pytest.raises(InputError, match="Row 2 of X holds None"):
        loaded.predict(["a", None])


@pytest.mark.filterwarnings("ignore:.*hardly ever predicted")
def test_a_text_classifier_trains_and_stays_free_in_length(reviews, tmp_path):
    module, tokenizer, texts, y = reviews
    briefly = {"method": "laplace", "config": Config(epochs=1), "random_state": 0}
    model = dubito.Classifier(network=module, tokenizer=tokenizer, **briefly)
    assert model.fit(texts, y, calibration="split").score(texts, y) > 0.8
    check_export(model, tokenizer, texts, tmp_path / "model.onnx")


def test_an_image_classifier_takes_files_of_any_size(tmp_path):
    sizes = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1], "layer_type": "basic"}
    config = transformers.ResNetConfig(id2label={0: "owl", 1: "crane", 2: "crane"}, **sizes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = transformers.ResNetForImageClassification(config).eval()
    transformers.ConvNextImageProcessorPil(size={"shortest_edge": 16}).save_pretrained(tmp_path)
    processor, rng = (
        transformers.AutoImageProcessor.from_pretrained(tmp_path),
        np.random.default_rng(0),
    )
    paths = [tmp_path / f"{i}.png" for i in range(80)]
    for path in paths:
        patches = Image.fromarray(rng.integers(256, size=(2, 2, 3), dtype=np.uint8))
        patches.resize(rng.integers(20, 40, 2).tolist()).save(path)
    pixels = processor([Image.open(path) for path in paths], return_tensors="pt")["pixel_values"]
    module.classifier[1].bias.data -= module(pixels).logits.mean(0)
    y = np.array(["owl", "crane", "crane (2)"])[module(pixels).logits.argmax(1)]
    model = dubito.wrap(module, paths, y, processor=processor, random_state=0)
    assert model.predict(paths).tolist() == y.tolist()
    larger = torch.cat([pixels, pixels], dim=3)[:9]
    assert (
        model.predict_proba(larger).argmax(1) == (module(larger).logits.argmax(1) - 1) % 3
    ).all()
