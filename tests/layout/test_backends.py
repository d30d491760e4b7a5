"""Inference and the rules for casts are the same with NumPy alone as with torch."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tests.processes import output_of
from trl_shared.layout.layout import BatchForm, Layout
from trl_shared.ring.schema import Settings
from trl_shared.rows.layout import TensorLayout

DTYPES = st.sampled_from(
    ["bool", "int8", "uint8", "int32", "int64", "float16", "float32", "float64", "complex64"]
)


def outcome(cls, first, second):
    layout = cls.infer(first, Settings(10), BatchForm(labelled=True))
    try:
        columns, _ = layout.columns_of(second, BatchForm())
    except (TypeError, ValueError) as error:
        return layout.schema, type(error)
    return layout.schema, np.nan_to_num(np.asarray(columns[0])).tolist()


@settings(max_examples=300)
@given(stored=DTYPES, values=DTYPES.flatmap(lambda dtype: arrays.arrays(dtype, 2)))
def test_same_schema_and_same_casts(stored, values):
    first, second = {"x": np.zeros(2, stored)}, {"x": values}
    assert outcome(Layout, first, second) == outcome(TensorLayout, first, second)


@pytest.mark.parametrize(
    ("module", "absent"),
    [("layout.layout", "torch"), ("net.server.server", "torch"), ("dataset.dataset", "torchrl")],
)
def test_lower_layers_import_nothing_above(processes, module, absent):
    program = f"import sys, trl_shared.{module}; print({absent!r} in sys.modules)"
    assert output_of(processes.program(program)) == "False\n"
