"""The user's own models, on rows and targets next to the usual ones."""

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from onnx import numpy_helper, parser
from torch import nn

import dubito
from dubito import Config, DubitoWarning, InputError
from dubito.data.table import TableSchema
from dubito.methods.auto.own_experts import _as_frame
from dubito.methods.wrap.posterior import Posterior
from dubito.nn.inputs import TableTensors


def identity() -> onnx.ModelProto:
    model = parser.parse_model("""<ir_version: 8, opset_import: ["" : 18]>
        net (float[N, 3] x) => (float[N, 3] y) { y = MatMul(x, weight) }""")
    model.graph.initializer.append(numpy_helper.from_array(np.eye(3, dtype="f"), "weight"))
    return model


def test_wrap_keeps_the_order_of_grades():
    rng, grades = np.random.default_rng(0), ["low", "mid", "high"]
    x = rng.normal(size=(300, 3))
    y = pd.Categorical.from_codes((x + rng.gumbel(size=x.shape)).argmax(1), grades, ordered=True)
    model = dubito.wrap(identity(), x, y, classes=grades, random_state=0)
    answer = model.assess([[1.0, -1.5, 1.0]]).iloc[0]
    assert answer["prediction"] == "mid"
    assert {*answer["prediction_set"]} == {*grades}


def test_a_wild_row_is_no_axis_of_the_posterior():
    features = np.random.default_rng(0).normal(size=(400, 3))
    features[0] = 5000, 123, -77
    posterior = Posterior.fit(features, features[:, :1], np.ones(400))
    assert 1 / posterior.variances.min() < 2 * 400


def test_a_teacher_gets_whole_numbers_whole():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"count": rng.poisson(5, 300) * 7, "size": rng.normal(size=300)})
    schema, table, _ = TableSchema.learn(frame, None, ())
    given = _as_frame(schema, TableTensors.of(table))
    assert given["count"].tolist() == frame["count"].tolist()
    np.testing.assert_allclose(given["size"], frame["size"], atol=1e-6)


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.places = nn.Embedding(11, 4), nn.Embedding(12, 4)
        self.head = nn.Linear(4, 2)

    def forward(self, tokens):
        x = self.embed(tokens) + self.places(torch.arange(tokens.shape[1]))
        return self.head((x * (tokens > 0)[..., None]).sum(1))


class Cropping(nn.Linear):
    def forward(self, x):
        return super().forward((x[:, -12:] if x.shape[1] > 12 else x).sum(1))


def lengths(rows):
    return [*(4 + i % 3 for i in range(rows - 1)), 13]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["wrap", "laplace"])
def test_a_row_beyond_the_table_of_positions_is_refused(method):
    x = [torch.randint(1, 11, (n,)) for n in lengths(600)]
    config = None if method == "wrap" else Config(epochs=1)
    with pytest.raises(InputError, match=r"fails on a .*13"):
        dubito.Classifier(network=Positions(), method=method, config=config).fit(
            x, np.arange(600) % 2
        )


@pytest.mark.slow
def test_wrap_refuses_an_export_that_differs_on_the_longest_row():
    x = [torch.randn(n, 3) for n in lengths(60)]
    with pytest.raises(InputError, match=r"other answers.*its length"):
        dubito.wrap(Cropping(3, 2), x, np.arange(60) % 2)


def test_a_tokenizer_reads_later_rows_as_it_read_those_of_the_fit():
    transformers = pytest.importorskip("transformers")
    from dubito.data.tensors import Tokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdef"]
    theirs = transformers.BertTokenizer(
        vocab={word: i for i, word in enumerate(words)}, truncation_side="left"
    )
    pairs, single = (
        Tokenizer.of(theirs, {"p": ["a"], "h": ["b"]}, 6),
        Tokenizer.of(theirs, ["a"], 6),
    )
    assert pairs({"h": ["b"], "p": ["a"]})[0]["input_ids"] == [theirs("a", "b")["input_ids"]]
    with pytest.raises(InputError, match="had 2 texts, and each of X has 1"):
        pairs(["a", "b"])
    with pytest.raises(InputError, match="had 1 text, and each of X has 2"):
        single(pd.DataFrame({"review": ["a"], "region": ["b"]}))
    with pytest.warns(DubitoWarning, match="reads 6 tokens"):
        tokens = single("a b c d e f")[0]["input_ids"]
    assert tokens == [theirs("c d e f")["input_ids"]]
