"""TensorRT's deformable-attention plugin node, and what it computes in ordinary ONNX operators."""

from copy import deepcopy
from itertools import product
from typing import TYPE_CHECKING

from dino_extend.core.errors import require
from dino_extend.core.onnx_files import opset_of

if TYPE_CHECKING:
    from onnx import ModelProto

PLUGIN = "MultiscaleDeformableAttnPlugin_TRT"
DOMAIN = "nvidia"

# In ONNX's text syntax, with only operators that mean the same from opset 12 on, since TAO's files may be that old.
# Inputs: value (B, S, M, D), shapes (L, 2) as height and width, starts (L), locations (B, Q, M, L, P, 2) as x and y
# in 0..1, and weights (B, Q, M, L, P). A sample is four rows of a (B * S * M, D) table, fetched with Gather.
# The tensor names are stored in exported files.
_TABLE = """
    zero = Constant <value = int32 {0}> ()
    one = Constant <value = int32 {1}> ()
    two = Constant <value = int32 {2}> ()
    half = Constant <value = float {0.5}> ()
    whole = Constant <value = float {1}> ()
    nothing = Constant <value = float {0}> ()
    last_axis = Constant <value_ints = [3]> ()
    point_axes = Constant <value_ints = [2, 3, 4]> ()
    rest = Constant <value_ints = [-1]> ()
    by_level = Constant <value_ints = [-1, 1]> ()
    by_head = Constant <value_ints = [-1, 1, 1]> ()
    by_image = Constant <value_ints = [-1, 1, 1, 1, 1]> ()
    flat_points = Constant <value_ints = [0, 0, 0, -1]> ()
    row_of_points = Constant <value_ints = [0, 0, 0, 1, -1]> ()

    value_shape = Shape (value)
    channels = Gather (value_shape, last_axis)
    table_shape = Concat <axis = 0> (rest, channels)
    table = Reshape (value, table_shape)
    sizes = Cast <to = 6> (value_shape)
    batch = Gather (sizes, zero)
    cells = Gather (sizes, one)
    heads = Gather (sizes, two)
    weights_shape = Shape (weights)
    points_shape = Gather (weights_shape, point_axes)
    levels = Cast <to = 6> (shapes)

    image_list = Range (zero, batch, one)
    images = Reshape (image_list, by_image)
    image_start = Mul (images, cells)
    start_list = Cast <to = 6> (starts)
    level_start = Reshape (start_list, by_level)
    start_cell = Add (image_start, level_start)
    start_row = Mul (start_cell, heads)
    head_list = Range (zero, heads, one)
    head_numbers = Reshape (head_list, by_head)
    head = Expand (head_numbers, points_shape)
    origin = Add (start_row, head)
"""

# The two cells on either side of each point along one axis, and their shares. Cell numbers are integers from the
# start, as an engine may compute floats in half precision. The sizes are expanded since short broadcasts are slow.
_AXIS = """
    {a}_sides = Gather <axis = 1> (levels, {side})
    {a}_side = Reshape ({a}_sides, by_level)
    {a}_count = Expand ({a}_side, points_shape)
    {a}_last = Sub ({a}_count, one)
    {a}_length = Cast <to = 1> ({a}_count)
    {a}_location = Gather <axis = 5> (locations, {coordinate})
    {a}_scaled = Mul ({a}_location, {a}_length)
    {a}_place = Sub ({a}_scaled, half)
    {a}_floor = Floor ({a}_place)
    {a}1_share = Sub ({a}_place, {a}_floor)
    {a}0_share = Sub (whole, {a}1_share)
    {a}0 = Cast <to = 6> ({a}_floor)
    {a}1 = Add ({a}0, one)
"""

# A cell outside the level is read at the edge, with no weight.
_NEIGHBOUR = """
    {n}_positive = Max ({n}, zero)
    {n}_cell = Min ({n}_positive, {a}_last)
    {n}_inside = Equal ({n}, {n}_cell)
    {n}_weight = Where ({n}_inside, {n}_share, nothing)
"""

_ROWS = """
    y_stride = Mul (x_count, heads)
    x0_row = Mul (x0_cell, heads)
    x1_row = Mul (x1_cell, heads)
    y0_offset = Mul (y0_cell, y_stride)
    y1_offset = Mul (y1_cell, y_stride)
    y0_row = Add (y0_offset, origin)
    y1_row = Add (y1_offset, origin)
    y0_attention = Mul (y0_weight, weights)
    y1_attention = Mul (y1_weight, weights)
"""

# One corner at a time, so that only a quarter of the samples is ever in memory.
_CORNER = """
    {x}{y}_row = Add ({x}_row, {y}_row)
    {x}{y}_rows = Reshape ({x}{y}_row, flat_points)
    {x}{y}_samples = Gather (table, {x}{y}_rows)
    {x}{y}_weight = Mul ({x}_weight, {y}_attention)
    {x}{y}_weights = Reshape ({x}{y}_weight, row_of_points)
    {x}{y} = MatMul ({x}{y}_weights, {x}{y}_samples)
"""

_SUM = """
    top = Add (x0y0, x1y0)
    bottom = Add (x0y1, x1y1)
    total = Add (top, bottom)
    attended = Reshape (total, flat_points)
"""


def has_plugin(model: "ModelProto") -> bool:
    return any(node.op_type == PLUGIN for node in model.graph.node)


def runnable(model: "ModelProto") -> "ModelProto":
    """The model with ordinary operators in place of its plugin nodes. `model` is not changed."""
    if not has_plugin(model):
        return model
    model = deepcopy(model)
    for node in model.graph.node:
        if node.op_type == PLUGIN:
            node.domain = DOMAIN  # graph editors drop it
    opset = opset_of(model)
    model.functions.append(require("onnx.parser").parse_function(_definition(opset)))
    model = require("onnx.inliner").inline_local_functions(model)
    others = [entry for entry in model.opset_import if entry.domain != DOMAIN]
    del model.opset_import[:]
    model.opset_import.extend(others)
    return model


def _definition(opset: int) -> str:
    steps = [
        _TABLE,
        _AXIS.format(a="x", side="one", coordinate="zero"),
        _AXIS.format(a="y", side="zero", coordinate="one"),
        *(_NEIGHBOUR.format(a=axis, n=axis + number) for axis, number in product("xy", "01")),
        _ROWS,
        *(_CORNER.format(x=x, y=y) for x, y in product(("x0", "x1"), ("y0", "y1"))),
        _SUM,
    ]
    header = f'<domain: "{DOMAIN}", opset_import: ["": {opset}]>'
    return f"{header} {PLUGIN} (value, shapes, starts, locations, weights) => (attended) {{{''.join(steps)}}}"
