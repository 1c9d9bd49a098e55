"""The names under which a model stores how more than 8 bits become 8. data/bit_depth.py has the rules."""

from typing import Literal

DeepPixels = Literal["usual_or_own_range", "divided_by_257"]

DEEP_PIXELS: DeepPixels = "usual_or_own_range"  # a new model's
