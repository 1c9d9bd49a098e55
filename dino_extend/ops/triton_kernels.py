"""The GPU kernels. A program takes BLOCK_ROWS rows of (image, query, head), with all their channels.

Tensors are contiguous. Level sizes arrive as tuples of floats: scalars need no copy to the device, and Triton
compiles anew for the values of integers, but not of floats.
"""

# Triton reads annotations as types of its own, so only constants have them.
# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def _softmax(logits, row, live, COUNT: tl.constexpr, BLOCK_COUNT: tl.constexpr):
    """All weights of each row, (rows, BLOCK_COUNT), and the peak and total that give any one of them."""
    index = tl.arange(0, BLOCK_COUNT)[None, :]
    scores = tl.load(logits + row[:, None] * COUNT + index, mask=live[:, None] & (index < COUNT), other=0.0)
    scores = tl.where(index < COUNT, scores.to(tl.float32), -float("inf"))
    peak = tl.max(scores, axis=1)
    powers = tl.exp(scores - peak[:, None])
    total = tl.sum(powers, axis=1)
    return powers / total[:, None], peak, total


@triton.jit
def _load(pointer, mask):
    return tl.load(pointer, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _locate(offset, anchor, side, live):
    """Along one axis: the pixel before the point, the way to the next in 0..1, and whether the point is in reach."""
    position = (_load(anchor, live) + _load(offset, live) * _load(anchor + 2, live)) * side - 0.5
    inside = live & (position >= -1.0) & (position < side)  # false for NaN
    position = tl.where(inside, position, 0.0)
    before = tl.floor(position)
    return before.to(tl.int32), position - before, inside


@triton.jit
def _corner(first, x, y, inside, height, width, STRIDE: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr):
    """The int64 indices and the mask of one pixel of each row, both (rows, BLOCK)."""
    channel = tl.arange(0, BLOCK)[None, :]
    inside = inside & (x >= 0) & (x < width) & (y >= 0) & (y < height)
    start = first + (y * width + x).to(tl.int64) * STRIDE
    return start[:, None] + channel, inside[:, None] & (channel < CHANNELS)


@triton.jit(do_not_specialize=["rows", "queries", "pixels"])
def forward_kernel(
    value, offsets, logits, anchors, output,
    heights, widths, rows, queries, pixels,
    HEADS: tl.constexpr, CHANNELS: tl.constexpr, LEVELS: tl.constexpr, POINTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr, BLOCK_COUNT: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    live = row < rows
    first = (row // HEADS // queries * pixels * HEADS + row % HEADS) * CHANNELS  # this head in the level's first pixel
    _, peak, total = _softmax(logits, row, live, LEVELS * POINTS, BLOCK_COUNT)
    result = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    for level in tl.static_range(LEVELS):
        height, width = tl.cast(heights[level], tl.int32), tl.cast(widths[level], tl.int32)
        anchor = anchors + (row // HEADS * LEVELS + level) * 4
        for point in range(POINTS):
            at = (row * LEVELS + level) * POINTS + point
            weight = tl.exp(_load(logits + at, live) - peak) / total
            x, right, inside = _locate(offsets + 2 * at, anchor, width, live)
            y, down, inside = _locate(offsets + 2 * at + 1, anchor + 1, height, inside)
            for corner in tl.static_range(4):
                x_share = right if corner % 2 else 1 - right
                y_share = down if corner // 2 else 1 - down
                index, mask = _corner(
                    first, x + corner % 2, y + corner // 2, inside, height, width,
                    HEADS * CHANNELS, CHANNELS, BLOCK_CHANNELS,
                )  # fmt: skip
                result += (weight * x_share * y_share)[:, None] * _load(value + index, mask)
        first += height.to(tl.int64) * width * (HEADS * CHANNELS)
    channel = tl.arange(0, BLOCK_CHANNELS)[None, :]
    tl.store(output + row[:, None] * CHANNELS + channel, result, mask=live[:, None] & (channel < CHANNELS))


@triton.jit(do_not_specialize=["rows", "queries", "pixels"])
def backward_kernel(
    value, offsets, logits, anchors, grad_output, grad_value, grad_offsets, grad_logits,
    heights, widths, rows, queries, pixels,
    HEADS: tl.constexpr, CHANNELS: tl.constexpr, LEVELS: tl.constexpr, POINTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr, BLOCK_COUNT: tl.constexpr,
):  # fmt: skip
    """`grad_value` is float32 and starts at zero, since many rows add to each of its pixels."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    live = row < rows
    first = (row // HEADS // queries * pixels * HEADS + row % HEADS) * CHANNELS
    weights, peak, total = _softmax(logits, row, live, LEVELS * POINTS, BLOCK_COUNT)
    channel, slot = tl.arange(0, BLOCK_CHANNELS)[None, :], tl.arange(0, BLOCK_COUNT)[None, :]
    grad = _load(grad_output + row[:, None] * CHANNELS + channel, live[:, None] & (channel < CHANNELS))
    grad_weights = tl.zeros((BLOCK_ROWS, BLOCK_COUNT), tl.float32)
    for level in tl.static_range(LEVELS):
        height, width = tl.cast(heights[level], tl.int32), tl.cast(widths[level], tl.int32)
        anchor = anchors + (row // HEADS * LEVELS + level) * 4
        for point in range(POINTS):
            at = (row * LEVELS + level) * POINTS + point
            weight = tl.exp(_load(logits + at, live) - peak) / total
            x, right, inside = _locate(offsets + 2 * at, anchor, width, live)
            y, down, inside = _locate(offsets + 2 * at + 1, anchor + 1, height, inside)
            sample, x_slope, y_slope = tl.zeros_like(grad), tl.zeros_like(grad), tl.zeros_like(grad)
            for corner in tl.static_range(4):
                x_share = (right if corner % 2 else 1 - right)[:, None]
                y_share = (down if corner // 2 else 1 - down)[:, None]
                index, mask = _corner(
                    first, x + corner % 2, y + corner // 2, inside, height, width,
                    HEADS * CHANNELS, CHANNELS, BLOCK_CHANNELS,
                )  # fmt: skip
                pixel = _load(value + index, mask)
                sample += x_share * y_share * pixel
                x_slope += (y_share if corner % 2 else -y_share) * pixel
                y_slope += (x_share if corner // 2 else -x_share) * pixel
                tl.atomic_add(grad_value + index, weight[:, None] * x_share * y_share * grad, mask=mask, sem="relaxed")
            grad_x = weight * tl.sum(x_slope * grad, axis=1) * _load(anchor + 2, inside) * width
            grad_y = weight * tl.sum(y_slope * grad, axis=1) * _load(anchor + 3, inside) * height
            tl.store(grad_offsets + 2 * at, grad_x, mask=live)
            tl.store(grad_offsets + 2 * at + 1, grad_y, mask=live)
            grad_weight = tl.sum(sample * grad, axis=1)[:, None]
            grad_weights = tl.where(slot == level * POINTS + point, grad_weight, grad_weights)
        first += height.to(tl.int64) * width * (HEADS * CHANNELS)
    grad_scores = weights * (grad_weights - tl.sum(weights * grad_weights, axis=1)[:, None])
    stored = live[:, None] & (slot < LEVELS * POINTS)
    tl.store(grad_logits + row[:, None] * (LEVELS * POINTS) + slot, grad_scores, mask=stored)
