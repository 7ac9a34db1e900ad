import re
import shutil
from xml.etree import ElementTree

import keras
import pytest
import tensorflow as tf

from orchestrator.backends.tensorflow.contents import read_contents
from orchestrator.backends.tensorflow.diagnostics.outlines import Node
from orchestrator.checkpoints.copies.copying import snapshot
from orchestrator.core.errors import OrchestratorError
from orchestrator.reports import drawing
from orchestrator.tools.opening import plain_job
from tests.support.models import classifier, v1


def source(path, *, has_graph=True, depth=None, highlights=(), everything=False):
    with snapshot(path) as (checkpoint, _, _):
        nodes = read_contents(checkpoint, plain_job(), path.parent, lacks_graph=not has_graph).outline()
    return drawing.draw(nodes, depth=depth, highlights=list(highlights), everything=everything).source


def test_a_graph_has_scopes_shapes_and_colours_but_no_optimiser(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, (None, 4), name="x")
        for scope in ("first", "second"):
            with v1.variable_scope(scope):
                x = tf.nn.relu(tf.matmul(x, v1.get_variable("w", (4, 4))))
        v1.train.AdamOptimizer().minimize(tf.reduce_sum(x))
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(tmp_path / "m"))
    drawn = source(tmp_path / "m", highlights=["first/Relu", "second/w"])
    assert (drawn.count("subgraph cluster_n"), "?×4" in drawn) == (2, True)
    assert not re.search("Adam|save|gradients|Initializer", drawn)
    assert all(drawn.count(drawing._colour(index)) == 2 for index in (0, 1))
    assert "MatMul" not in source(tmp_path / "m", depth=1)
    assert "Adam" in source(tmp_path / "m", everything=True)


def test_keras_models_exports_and_bare_weights_are_drawn(tmp_path):
    inner, x = classifier(), keras.Input((4,), name="start")
    model = keras.Model(x, keras.layers.Concatenate(name="joined")([inner(x), x]))
    model.save(tmp_path / "m.keras")
    model.export(tmp_path / "export", verbose=False)
    model.save_weights(tmp_path / "m.weights.h5")
    drawn = source(tmp_path / "m.keras")
    assert (drawn.count(" -> "), drawn.count("subgraph"), "hidden\\nDense" in drawn) == (7, 1, True)
    assert "Softmax" in source(tmp_path / "export")
    assert "4×8" in source(tmp_path / "m.weights.h5")


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_awkward_names_stay_text(tmp_path):
    names = ['say "hi"', "a:b", "<b>x<b>", "back\\N", "&amp;"]
    nodes = [Node(name, "Op", [(earlier, "")]) for earlier, name in zip(["", *names], names, strict=False)]
    drawing.save(drawing.draw(nodes, depth=None, highlights=["<b>"], everything=False), tmp_path / "g.svg")
    texts = [element.text for element in ElementTree.parse(tmp_path / "g.svg").iter("{http://www.w3.org/2000/svg}text")]
    assert set(texts) == {*names, "Op", "<b>", "highlights"}


def test_without_graphviz_dot_files_work_and_pictures_say_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    graph = drawing.draw([Node("a", "Op")], depth=None, highlights=[], everything=False)
    drawing.save(graph, tmp_path / "g.dot")
    assert (tmp_path / "g.dot").read_text().startswith("digraph")
    with pytest.raises(OrchestratorError, match="apt install graphviz"):
        drawing.save(graph, tmp_path / "g.png")
