"""Gives both models identical tensors, so that only the graph, its precision and its columns can differ."""

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property

from dino_extend.core.errors import DinoExtendError
from dino_extend.deploy.metadata import Precision
from dino_extend.deploy.onnx_runtime import OnnxRuntime
from dino_extend.deploy.parity import TOLERANCE, Parity, session_parity
from dino_extend.deploy.precision import fit_in_half, has_rounded_weights, widened
from dino_extend.deploy.runtime import DeployedModel
from dino_extend.deploy.verification.bench import Bench, Output, Setup
from dino_extend.deploy.verification.gap import Cause, Trial
from dino_extend.deploy.verification.repairs import (
    find_repair,
    lacking,
    positional_columns,
    score_repair,
    typical_error,
)
from dino_extend.models import Detector

PROBES = 6  # the worst images, which the experiments here use
# The typical error that rounding, and the proposals that it reorders, can explain.
ROUNDING = {"FP32": 0.005, "FP16": 0.02, None: 0.02, "INT8": 0.1}
ROUNDED_WEIGHTS = 0.1  # the largest error in FP32 from weights that were FP16, under one ranking
_USE_FP32 = "Use FP32, or keep more layers in it, or accept the difference with --tolerance."


@dataclass(frozen=True)
class GraphCheck:
    summary: str
    causes: list[Cause] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    exact: bool = False  # the same outputs, ties aside
    rounding: Cause | None = None  # to blame only if the models end up too far apart
    expects_other_input: bool = False


@dataclass(frozen=True)
class SameInput:
    bench: Bench
    model: DeployedModel
    deployed: Setup
    images: Sequence[int]

    @property
    def source(self) -> Setup:
        """The reference, fed as the deployed model is."""
        return replace(self.bench.reference, pipeline=self.deployed.pipeline)

    @cached_property
    def precision(self) -> Precision | None:
        """A file that was converted to FP16 and back counts as FP16, unless the checkpoint was too."""
        runtime, detector = self.model.runtime, self.bench.reference.model
        if runtime.precision == "FP32" and isinstance(runtime, OnnxRuntime) and isinstance(detector, Detector):
            trained = (weights.detach().cpu().numpy() for weights in detector.parameters())
            return "FP16" if has_rounded_weights(runtime.model) and not fit_in_half(trained) else "FP32"
        return runtime.precision

    def check(self, *, differs: bool) -> GraphCheck:
        """Unless the model `differs` past the tolerance, rounding errors are not looked into."""
        precision = self.precision
        parity = self.parity() if precision == "FP32" else None
        if parity and parity.ok():
            return GraphCheck(str(parity), exact=True)
        expected = list(self.bench.outputs(self.source, self.images))
        error, limit = self._error(self.deployed, expected), ROUNDING[precision]
        summary = f"scores and boxes typically differ by {error:.1e}" if error < math.inf else "the model gives NaN"
        if parity and max(parity.score_error, parity.box_error) < math.inf:
            summary = str(parity)
        if parity is None and error <= limit and not differs:
            return GraphCheck(summary, list(filter(None, [lacking(self.bench.classes, self.deployed.columns)])))
        repaired = find_repair(self.bench, self.deployed, expected, self.images, limit) or self.deployed
        trials = score_repair(self.bench, self.deployed, repaired)
        causes = [trial.cause for trial in trials] + list(filter(None, [lacking(self.bench.classes, repaired.columns)]))
        if causes:
            return GraphCheck(summary, causes, trials, expects_other_input=repaired.pipeline != self.deployed.pipeline)
        if rounding := self._rounding(error, expected):
            return GraphCheck(summary, rounding=rounding)
        if parity is None and error <= TOLERANCE and self._agrees(self.deployed):
            return GraphCheck(summary)
        return GraphCheck(summary, [self._graph(summary)])

    def parity(self, model: DeployedModel | None = None, tie_width: float = TOLERANCE) -> Parity | None:
        """None where it cannot be measured: it needs the graph's ranking of proposals, and the checkpoint's columns."""
        model, detector = model or self.model, self.bench.reference.model
        if not (isinstance(model.runtime, OnnxRuntime) and isinstance(detector, Detector)):
            return None
        if self.deployed.columns != positional_columns(model, self.bench.classes):
            return None
        on_cpu = deepcopy(detector).cpu() if next(detector.parameters()).is_cuda else detector  # a GPU uses TF32
        batches = (self.bench.tensor(self.deployed.pipeline, image)[None] for image in self.images)
        return session_parity(on_cpu, model.runtime.session, self.deployed.columns[0] or 0, batches, tie_width)

    def batch_fault(self) -> Cause | None:
        """A traced graph can have its batch size, or a mix of its images, baked in."""
        images = [*self.images, *self.images][:2]  # a lone image goes in twice
        alone = list(self.bench.outputs(self.deployed, images, batch_size=1))
        as_they_are = tuple(range(len(self.model.classes)))
        if typical_error(alone, alone, as_they_are) == math.inf:
            return None
        try:
            together = list(self.bench.outputs(self.deployed, images, batch_size=2))
        except DinoExtendError:
            together = []
        if len(together) == len(alone):
            errors = [typical_error([one], [other], as_they_are) for one, other in zip(alone, together, strict=True)]
            is_engine = not isinstance(self.model.runtime, OnnxRuntime)  # it may pick other kernels for another batch
            if max(errors) <= ROUNDING["INT8" if is_engine else self.precision]:
                return None
        problem = "In a batch of two, it fails or gives other outputs than for each image alone."
        return Cause("graph", "batch", problem, "Export it again, or deploy it with a batch size of 1.", fatal=True)

    def _error(self, setup: Setup, expected: Sequence[Output]) -> float:
        return typical_error(expected, list(self.bench.outputs(setup, self.images)), setup.columns)

    def _agrees(self, setup: Setup) -> bool:
        return self.bench.gap(self.source, setup, self.images).agrees(1)

    def _agrees_but_for_rounding(self, wide: DeployedModel, expected: Sequence[Output]) -> bool:
        setup = replace(self.deployed, model=wide)
        if self._error(setup, expected) > ROUNDING["FP16"]:
            return False
        return self._agrees(setup) or bool(
            (parity := self.parity(wide, ROUNDED_WEIGHTS)) and parity.ok(ROUNDED_WEIGHTS)
        )

    def _rounding(self, error: float, expected: Sequence[Output]) -> Cause | None:
        runtime, precision = self.model.runtime, self.precision
        errors = f"outputs typically differ by {error:.1e}" if error < math.inf else "it overflows into NaN"
        if isinstance(runtime, OnnxRuntime) and precision == "FP16":
            wide = replace(self.model, runtime=OnnxRuntime(widened(runtime.model), self.model.path))
            if not self._agrees_but_for_rounding(wide, expected):
                return None
            problem = f"The file is FP16, and {errors}. Run in FP32, it agrees up to the rounding of its weights."
            return Cause("precision", precision, problem, _USE_FP32)
        if isinstance(runtime, OnnxRuntime) and precision == "FP32":
            return None
        if error > ROUNDING[precision] and (error < math.inf or precision == "FP32"):
            return None
        problem = f"On the same input {errors}, as {precision or 'reduced precision'} arithmetic can explain."
        fix = "Rounding reorders nearly tied proposals; verify the ONNX file, where that can be ruled out."
        return Cause("precision", precision, problem, fix if precision == "FP32" else _USE_FP32)

    def _graph(self, summary: str) -> Cause:
        problem = f"On the same input {summary}. No other order of classes or common normalisation restores them."
        if isinstance(self.model.runtime, OnnxRuntime):
            return Cause("graph", None, problem, "Export this checkpoint again.")
        fix = (
            "Verify the ONNX file. If that passes, build an FP32 engine: if that passes too, a layer fails in reduced "
            "precision, and if not, TensorRT compiles the graph wrongly, so try the other form of attention."
        )
        return Cause("graph", None, problem, fix)
