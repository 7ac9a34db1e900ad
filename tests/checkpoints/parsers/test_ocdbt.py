import numpy as np
import pytest
import tensorstore

from orchestrator.checkpoints.parsers.ocdbt import spans_in_use
from orchestrator.checkpoints.sources import locate


@pytest.mark.parametrize("compression", [None, {"id": "zstd"}])
def test_the_values_of_a_deep_tree_are_found_where_tensorstore_put_them(tmp_path, compression):
    config = {"max_decoded_node_bytes": 200, "max_inline_value_bytes": 20, "compression": compression}
    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{tmp_path}/", "config": config}).result()
    random = np.random.default_rng(0)
    values = {f"layer.{index}/0.0": random.bytes(random.integers(1, 60)) for index in range(80)}
    for key, value in values.items():
        store[key] = value
    found = {
        (tmp_path / span.file).read_bytes()[span.offset :][: span.length] for span in spans_in_use(locate(tmp_path))
    }
    assert {content for content in found if not content.startswith(b"\x0c\xdb")} == {
        value for value in values.values() if len(value) > 20
    }
