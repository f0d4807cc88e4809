import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from dubito.sessions import check_graph


def external():
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[1])
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="weights.bin")
    return tensor


def sparse_external():
    return helper.make_sparse_tensor(external(), numpy_helper.from_array(np.array([0])), [4])


def graph(*nodes, **parts):
    return helper.make_graph(nodes, "g", [], [], **parts)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (graph(initializer=[external()]), "external data"),
        (graph(sparse_initializer=[sparse_external()]), "external data"),
        (graph(helper.make_node("Constant", [], ["c"], value=external())), "external data"),
        (graph(helper.make_node("Own", [], ["c"], domain="org.example")), "custom operators"),
        (graph(helper.make_node("RandomNormal", [], ["c"], shape=[1])), "random"),
        (graph(helper.make_node("Loop", [], ["c"], body=graph())), "loops"),
    ],
)
def test_anything_beyond_arithmetic_is_refused(body, cause):
    with pytest.raises(ValueError, match=cause):
        check_graph(helper.make_model(body).SerializeToString())


def test_local_functions_are_refused():
    function = helper.make_function("org.example", "Own", [], [], [], [])
    with pytest.raises(ValueError, match="custom operators"):
        check_graph(helper.make_model(graph(), functions=[function]).SerializeToString())


def test_an_ordinary_graph_passes_only_when_whole(classifier):
    check_graph(classifier.network.graph)
    with pytest.raises(ValueError, match="cut short"):
        check_graph(classifier.network.graph[:500])
