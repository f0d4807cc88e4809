"""Texts that a group repeats, and texts and codes that look like others."""

import json

import numpy as np
import pandas as pd
import pytest

from dubito.data.table import TableSchema
from dubito.predictive.novelty.table_signals import Wording
from dubito.runtime.file import Codec

NOTES = [f"the {['red', 'blue', 'green'][i % 3]} parcel came on day {i}" for i in range(40)]
OWNERS = np.arange(40).repeat(4)


def learnt(cells, kind=None, owners=None):
    frame = pd.DataFrame({"x": pd.Series(cells, dtype=object), "z": np.arange(len(cells)) / 2})
    return TableSchema.learn(frame, kind and {"x": kind}, (), owners=owners)


@pytest.mark.parametrize("kind", [None, "text"])
def test_a_text_that_a_group_repeats_is_read_as_one_row(kind):
    notes = ["quokka came late", *NOTES[1:]]
    schema = learnt(np.repeat(notes, 4), kind, OWNERS).schema
    (column,), (expected,) = schema.texts, learnt(notes).schema.texts
    assert (column.terms, column.total) == (expected.terms, 40)
    np.testing.assert_array_equal(column.rows, expected.rows)
    assert "quok" not in json.dumps(Codec().encode(schema, "schema"))


def test_a_word_needs_three_groups_also_when_one_is_left_out():
    extras = {0: "quokka heron", 1: "heron", 2: "heron"}
    notes = [f"{NOTES[g]} visit {i} {extras.get(g, '')}" for i, g in enumerate(OWNERS)]
    schema, table, _ = learnt(notes, owners=OWNERS)
    (column,) = schema.texts
    heron = column.terms[0].index("heron")
    assert "quokka" not in column.terms[0]
    assert (column.is_known()[heron], column.is_known(left_out=True)[heron]) == (True, False)
    for rows, is_known in ((slice(None), True), (slice(4, None), False)):
        wording = Wording.fit(table.take(rows), 0, False, OWNERS[rows])
        assert wording.is_known[column.ids[0]["heron"]] == is_known


def test_texts_that_agree_up_to_a_nul_are_read_apart():
    (column,), cells = learnt(NOTES).schema.texts, ["the\0red", "the\0blue"]
    assert column.read(pd.Series(cells, dtype=object)).tolist() == [*map(column.read_cell, cells)]


@pytest.mark.filterwarnings("ignore:Left out")
def test_the_dashes_of_a_code_are_no_words():
    assert learnt([f"AB - {i} / 7 - {i % 3}" for i in range(40)]).schema.columns[0].kind == "id"


def test_a_long_category_can_lose_its_terms():
    frame = pd.DataFrame({"x": NOTES * 30, "shop": [f"S{i % 300}" for i in range(1200)]})
    table = TableSchema.learn(frame, {"x": "text"}, ()).inputs
    terms = table.without_terms(np.array([False, True])).terms
    assert (table.terms[:, -1].any(), terms[:, -1].any()) == (True, False)
    np.testing.assert_array_equal(terms[:, :-1], table.terms[:, :-1])
