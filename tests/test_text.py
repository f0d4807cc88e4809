"""Tables with text and with long categories, from the fit to every way of serving them."""

import zipfile
from itertools import product

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

import dubito
import dubito.metrics
from dubito.config import METHODS
from dubito.export.c_file import CModel
from dubito.export.compiling import answers_in_c, built, find_compiler

WORDS = np.array(["".join(x) for x in product("bdfgklmn", "aeiou", "prst", ["a", "ol"])])
TOPICS = WORDS[:48].reshape(12, 4)  # [label, word]
FILLERS = np.r_[WORDS[48:], ["café", "东", "京", "😀"]]
TINY = {"hidden_size": 36, "num_hidden_layers": 1, "intermediate_size": 8}
ODD = [
    *("", "N/A", " null ", "***", "?!", "\0", "BAPA, Cafe\u0301\t东京😀", "ﬁ ﷺ 한국어 \U000e0101"),
    *("bapa'ol ba\u200bpa", "z" * 300, "bapa " * 5000, " " * 254 + "bapa", "é" * 255 + " bapa"),
]


def queries(rows, seed, labels=12):
    """Two words of a topic among others, of which some are rare."""
    rng = np.random.default_rng(seed)
    y, shares = rng.integers(labels, size=rows), 1 / np.arange(len(FILLERS), 0, -1)
    fillers = (rng.choice(FILLERS, rng.integers(3, 9), p=shares / shares.sum()) for _ in y)
    parts = zip(TOPICS[y], fillers, strict=True)
    texts = [" ".join(rng.permutation([*rng.choice(own, 2), *rest])) for own, rest in parts]
    return pd.DataFrame({"query": texts, "hour": rng.normal(size=rows)}), y


def brief(kind=dubito.Classifier, epochs=4, config=None, **parameters):
    config = dubito.Config(epochs=epochs, **config or {})
    return kind(config=config, random_state=0, n_jobs=1, **parameters)


@pytest.fixture(scope="module")
def model():
    X, y = queries(1500, seed=0)
    X.loc[0, "query"] += " xylophone"
    X["shop"] = [f"S{i % 300}" for i in range(len(X))]
    return brief(
        epochs=8, config={"members": 3, "widths": [1]}, effort="quick", missing=["***"]
    ).fit(X, y)


@pytest.fixture(scope="module")
def fresh():
    X, y = queries(2000, seed=1)
    return X.assign(shop=[f"S{i % 300}" for i in range(len(X))]), y


def test_it_learns_and_keeps_its_promises(model, fresh):
    X, y = fresh
    answers = model.assess(X)
    assert (answers["prediction"] == y).mean() > 0.97
    assert (answers["decision"] == "unfamiliar").mean() < 2 * model.false_alarm_
    assert not model.drift(X)["drifted"].any()


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("xq zzv wkj hhy xq", "query has 5 words, and under 3 training rows had 5 of them: 'xq'"),
        ("Где находится вокзал", "'где', 'находится', 'вокзал'"),
        ("bapa " * 30, "query has 30 words; training saw 5 to 10"),
        (None, "query is missing"),
    ],
)
def test_a_strange_text_is_unfamiliar_for_a_reason(model, text, reason):
    answer = model.assess({"query": text, "hour": 0.0, "shop": "S1"}, reasons=True).iloc[0]
    assert (answer["decision"], answer["novelty_columns"][0]) == ("unfamiliar", "query")
    assert reason in answer["reason"]


def test_a_query_of_common_words_that_fits_no_label_is_strange(model, fresh):
    X, _ = fresh
    vague = X.assign(query=X["query"].str.replace("|".join(TOPICS.flat), "café", regex=True))
    assert dubito.metrics.ood_auroc(*(model.assess(x)["novelty_score"] for x in (X, vague))) > 0.9


def test_new_words_and_other_topics_are_drift(model, fresh):
    X, y = fresh
    for batch in (X[y < 6], X.assign(query=X["query"].str.replace(r"^\w+", "wxyz", regex=True))):
        assert model.drift(batch)["drifted"][["query", "hour"]].tolist() == [True, False]


def test_explain_names_the_words_of_the_topic(model, fresh):
    X, y = (part[:20] for part in fresh)
    parts = model.explain(X)
    first = parts.pop("query_words").str.split().str[0]
    np.testing.assert_allclose(parts.sum(axis=1), model.predict_proba(X).max(axis=1), atol=1e-6)
    assert parts["query"].min() > 0.5
    assert np.mean([word in own for word, own in zip(first, TOPICS[y], strict=True)]) > 0.8


def test_the_file_answers_alike_and_lacks_one_rows_word(model, fresh, tmp_path):
    model.save(path := tmp_path / "model.dubito")
    pd.testing.assert_frame_equal(dubito.load(path).assess(fresh[0]), model.assess(fresh[0]))
    with zipfile.ZipFile(path) as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    assert b"bapa" in content
    assert b"xylo" not in content


@pytest.mark.slow
def test_every_way_of_serving_reads_the_raw_string_alike(model, fresh, tmp_path):
    X = fresh[0][250:300].assign(query=[*ODD, *fresh[0]["query"][: 50 - len(ODD)]])
    expected, feeds = model.assess(X), {name: X[name].to_numpy() for name in X}
    model.export_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    names = ["confidence", "novelty_score"]
    code = CModel.of(model._model, model._model.policy())
    flags = ["-O0", "-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
    files = {"model.c": code.source, "model.h": code.header}
    served = [
        dict(zip(names, session.run(names, feeds), strict=True)),
        answers_in_c(built(files, find_compiler(), flags, tuned=False), code, feeds),
        pd.DataFrame(map(model.compiled(), X.to_dict("records"))),
    ]
    for answers, name in product(served, names):
        np.testing.assert_allclose(answers[name], expected[name], atol=1e-3)
    assert not len(session.run(names, {name: x[:0] for name, x in feeds.items()})[0])


@pytest.mark.parametrize("method", [name for name in METHODS if name != "auto"])
def test_every_method_learns_from_text_alone(method):
    (X, y), (new, truth) = (queries(300, seed, labels=2) for seed in (0, 1))
    model = brief(method=method, epochs=10, config={"learning_rate": 0.02}).fit(X[["query"]], y)
    assert model.score(new, truth) > 0.9


def test_the_levels_of_a_long_category_keep_their_effects():
    rng = np.random.default_rng(0)
    effects, levels = rng.normal(size=600), np.arange(3000) % 600
    X = pd.DataFrame({"shop": [f"S{i}" for i in levels]})
    y = effects[levels] + rng.normal(0, 0.3, len(X))
    model = brief(dubito.Regressor, 20, {"learning_rate": 0.02}, method="plain").fit(X, y)
    assert np.std(model.predict(X[:600]) - effects) < 0.5  # 0.76 if only 253 were told apart


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """Random, but for the words `gooda` and `goodb`, and `bada` and `badb`, which are alike."""
    transformers = pytest.importorskip("transformers")
    folder, words = tmp_path_factory.mktemp("encoder"), ["gooda", "goodb", "bada", "badb"]
    tokens = [*words, "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS[:60]]
    (folder / "vocab.txt").write_text("\n".join(tokens))
    transformers.BertTokenizerFast.from_pretrained(folder).save_pretrained(folder)
    config = transformers.BertConfig(vocab_size=len(tokens), pad_token_id=4, **TINY)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = transformers.BertModel(config).requires_grad_(False)
    vectors = network.embeddings.word_embeddings.weight
    vectors[:4] = 10 * vectors[[0, 0, 2, 2]]
    network.save_pretrained(folder)
    return str(folder)


@pytest.mark.slow
def test_an_encoder_teaches_words_that_no_row_had(encoder):
    rng, y = np.random.default_rng(0), np.arange(300) % 2
    others = [" ".join(rng.choice(WORDS[:60], 3)) for _ in y]
    X, new = (
        pd.DataFrame({"note": np.where(y, f"good{end} ", f"bad{end} ").astype(object) + others})
        for end in "ab"
    )
    model = brief(method="plain", epochs=10, config={"learning_rate": 0.02}, backbone=encoder)
    with pytest.warns(dubito.DubitoWarning, match="came trained"):
        assert model.fit(X, y).score(new, y) > 0.9
    with pytest.raises(dubito.InputError, match="no column of text"):
        model.fit(rng.normal(size=(300, 2)), y)
