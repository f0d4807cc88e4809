"""Which columns are text, how a text is cut into terms, and which terms are kept."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

from dubito.data.table import TableSchema
from dubito.data.terms import EMPTY, UNKNOWN
from dubito.nn.terms import TermVectors
from dubito.runtime.file import Codec

ROWS = 60
NOTES = [f"the {['red', 'blue', 'green'][i % 3]} parcel came on day {i}" for i in range(ROWS)]


def learnt(**columns):
    return TableSchema.learn(pd.DataFrame({"z": np.arange(ROWS) / 2} | columns), None, ())


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("x", NOTES, "text"),
        ("x", [f"包裹在第{i}天到达了我们家" for i in range(ROWS)], "text"),
        ("x", NOTES[:6] * 10, "category"),
        ("x", pd.Categorical(NOTES[:30] * 2), "category"),
        ("x", [f"Ann Smith{'abcdef'[i % 6]}{'klmnopqrst'[i // 6]}" for i in range(ROWS)], "id"),
        ("x", [f"ann.b.smith{i}@mail.example.org" for i in range(ROWS)], "id"),
        ("order_id", NOTES, "id"),
    ],
)
def test_prose_is_text_and_names_and_codes_are_not(name, cells, kind):
    assert learnt(**{name: cells}).schema.columns[1].kind == kind


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("  Ça VA,\ttrès-bien!", "ca va tres bien"),
        ("Cafe\u0301 STRASSE Straße İz \uff21\uff22", "cafe strasse strasse iz ab"),
        ("don\u2019t\u00a0pay $5", "dont pay $ 5"),
        ("东京です😀ok", "东 京 て す 😀 ok"),
        ("N/A", ""),
        (None, ""),
        (12.0, "12"),
        ("a " * 1000, " ".join("a" * 32)),
    ],
)
def test_the_rule_of_words(text, words):
    assert learnt(x=NOTES).schema.texts[0].words(text) == words.split()


def test_a_word_gives_itself_its_pair_and_its_pieces():
    (column,) = learnt(x=NOTES).schema.texts
    names = {EMPTY: "", UNKNOWN: "?"} | {i: x for ids in column.ids for x, i in ids.items()}
    found = [names[i] for i in column.read_cell("The parcels, red")]
    assert found[:12] == [
        "the",
        ". the",
        "the",
        "the",
        "?",
        "",
        "parc",
        "",
        "red",
        "",
        "red",
        "red",
    ]
    assert not any(found[12:])


def test_no_term_of_one_or_two_rows_is_stored():
    notes = ["zebra zebra zebra quokka heron", "quokka heron", "heron", *NOTES[3:]]
    stored = json.dumps(Codec().encode(learnt(x=notes).schema, "schema"))
    assert "heron" in stored
    assert not any(part in stored for part in ("zebr", "bra", "quok", "kka"))


def test_the_user_is_told_if_many_texts_are_cut():
    assert "'x' is cut after 256 words" in learnt(x=[x * 50 for x in NOTES]).notes[0]
    assert not learnt(x=NOTES).notes


def test_both_halves_give_tf_idf():
    _, table, _ = learnt(x=NOTES, y=[f"{x} again" * 6 for x in reversed(NOTES)])
    layout, expected = table.layout.terms, 0
    for bag in layout.bags:
        counts = np.eye(len(layout.weights))[table.terms[:, bag.slots]].sum(axis=1)
        expected += counts * layout.weights / np.sqrt(counts @ layout.weights**2)[:, None]
    vectors, terms = TermVectors(layout), torch.as_tensor(table.terms)
    np.testing.assert_allclose(layout.matrix(table.terms).toarray(), expected, atol=1e-6)
    for module in (vectors, vectors.frozen(1, torch.Generator())):
        np.testing.assert_allclose(module(terms), expected @ layout.axes, atol=1e-4)
