"""One pass over the data for each way of deploying, and then the experiments that its result calls for.

A fixed input size changes every detection of a correct export. So the model is compared closely with the reference at
that size, and the reference at that size roughly with itself at its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from dino_extend.core.detections import Detections
from dino_extend.deploy.metadata import size_text
from dino_extend.deploy.nvinfer import NvinferConfig
from dino_extend.deploy.runtime import DeployedModel
from dino_extend.deploy.verification import deepstream
from dino_extend.deploy.verification.bench import Bench, Pipeline, Setup
from dino_extend.deploy.verification.gap import Cause, Gap, Trial, blame
from dino_extend.deploy.verification.preprocessing_trials import score_colours, score_geometry
from dino_extend.deploy.verification.repairs import claimed_columns
from dino_extend.deploy.verification.same_input import PROBES, GraphCheck, SameInput

_UNEXPLAINED = Cause(
    "graph",
    None,
    "The models differ on the whole data, but not on the images that the experiments used.",
    "Look at the report's images, and verify again on those alone.",
)


@dataclass(frozen=True)
class Route:
    """A way of deploying the model."""

    name: str
    setup: Setup
    effects: Sequence[deepstream.Effect] = ()

    def detections(self, bench: Bench, images: Sequence[int]) -> list[Detections]:
        found = bench.detections(self.setup, images, f"Running {self.name}")
        for effect in self.effects:
            found = [effect.apply(each) for each in found]
        return found

    def gap(self, bench: Bench, images: Sequence[int]) -> Gap:
        return bench.gap(bench.reference, self.detections(bench, images), images)


@dataclass(frozen=True)
class Outcome:
    name: str
    gap: Gap
    ok: bool
    only_ties: bool = False  # past the tolerance, but only since tied proposals swapped ranks
    against: str | None = None  # the size outcome that it is compared with, if not the reference as trained


@dataclass
class Diagnosis:
    tolerance: float
    same_input: str
    sizes: list[Outcome] = field(default_factory=list)  # what each input size costs the reference itself
    outcomes: list[Outcome] = field(default_factory=list)  # one for each route
    causes: list[Cause] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return all(each.ok for each in (*self.sizes, *self.outcomes)) and not any(each.fatal for each in self.causes)

    def add(self, causes: Sequence[Cause | None], trials: Sequence[Trial] = ()) -> None:
        """Drops duplicates, since two routes can share a cause."""
        self.causes = list(dict.fromkeys([*self.causes, *filter(None, causes)]))
        self.trials = list({trial.cause: trial for trial in [*self.trials, *trials]}.values())


def diagnose(
    bench: Bench, model: DeployedModel, pipeline: Pipeline, config: NvinferConfig | None, tolerance: float
) -> Diagnosis:
    plain = Route("Deployed", Setup(model, pipeline, claimed_columns(model, bench.classes)))
    configured = None if config is None else _through_deepstream(bench, model, plain.setup, config)
    sized = bench.sized_as(pipeline)
    gap = plain.gap(sized, bench.everything)
    same_input = SameInput(sized, model, plain.setup, _worst(gap))
    graph = same_input.check(differs=not gap.within(tolerance))
    diagnosis = Diagnosis(tolerance, graph.summary)
    diagnosis.add([*graph.causes, same_input.batch_fault()], graph.trials)
    if sized is not bench:
        _judge_size(diagnosis, bench, sized.reference)
    _judge(diagnosis, same_input, graph, plain, gap, always_score=False)
    if config and configured:
        diagnosis.add(deepstream.misfits(config, model))
        resized = sized.sized_as(configured.setup.pipeline)
        if resized is not sized:
            _judge_size(diagnosis, bench, resized.reference)
        gap = configured.gap(resized, bench.everything)
        _judge(diagnosis, replace(same_input, bench=resized), graph, configured, gap, always_score=True)
    return diagnosis


def _through_deepstream(bench: Bench, model: DeployedModel, deployed: Setup, config: NvinferConfig) -> Route:
    deepstream.warn_of_unchecked(config, model)
    runner = bench.reference if deepstream.wrong_size(config, model.input_size) else deployed
    setup = replace(runner, pipeline=deepstream.pipeline_of(config, deployed.pipeline, model.input_size))
    effects = deepstream.effects_of(config, bench.classes, deployed.columns, len(model.classes))
    return Route("DeepStream", setup, effects)


def _judge_size(diagnosis: Diagnosis, bench: Bench, sized: Setup) -> None:
    """`sized` is the reference of `bench` at another input size."""
    gap, pipeline = bench.gap(bench.reference, sized, bench.everything, rough=True), sized.pipeline
    name = f"{'Padded to' if pipeline.padding else 'At'} {size_text(pipeline.layout(bench.sizes[0]).canvas)}"
    ok = gap.within(diagnosis.tolerance)
    diagnosis.sizes.append(Outcome(name, gap, ok))
    if pipeline.padding or not ok:
        trials = score_geometry(bench, pipeline)
        diagnosis.add([] if ok else blame(trials, diagnosis.tolerance, at_least_one=True), trials)


def _judge(
    diagnosis: Diagnosis, same_input: SameInput, graph: GraphCheck, route: Route, gap: Gap, *, always_score: bool
) -> None:
    bench, tolerance = same_input.bench, diagnosis.tolerance
    only_ties = not gap.within(tolerance) and graph.exact and _only_ties(same_input, route, tolerance)
    ok = gap.within(tolerance) or only_ties
    against = diagnosis.sizes[-1].name if diagnosis.sizes else None
    diagnosis.outcomes.append(Outcome(route.name, gap, ok, only_ties, against))
    if ok and not always_score:
        return
    trials = [] if graph.expects_other_input else score_colours(bench, route.setup.pipeline)
    trials += [_score_effect(bench, effect) for effect in route.effects]
    diagnosis.add([trial.cause for trial in trials if trial.cause.fatal], trials)
    if ok:
        return
    source = replace(bench.reference, pipeline=route.setup.pipeline)
    rounding = graph.rounding and Trial(graph.rounding, bench.gap(source, route.setup, bench.sample))
    trials += [rounding] if rounding else []
    explained = bool(graph.causes) or any(trial.cause.fatal for trial in trials)
    blamed = blame(trials, tolerance, at_least_one=not explained)
    diagnosis.add(blamed if blamed or explained else [_UNEXPLAINED], trials)


def _score_effect(bench: Bench, effect: deepstream.Effect) -> Trial:
    """On every image, since no model has to run."""
    return Trial(effect.cause, Route("the reference", bench.reference, [effect]).gap(bench, bench.everything))


def _only_ties(same_input: SameInput, route: Route, tolerance: float) -> bool:
    """Whether the checkpoint would pass in the model's place, and the model equals it under one ranking."""
    bench = same_input.bench
    stand_in = replace(route, setup=replace(bench.reference, pipeline=route.setup.pipeline))
    if not all(stand_in.gap(bench, images).within(tolerance) for images in (bench.sample, bench.everything)):
        return False
    worst = _worst(bench.gap(stand_in.setup, route.setup, bench.everything))
    parity = replace(same_input, deployed=route.setup, images=worst).parity()
    return parity is not None and parity.ok() and parity.same_ranking_used


def _worst(gap: Gap) -> list[int]:
    return [difference.image for difference in gap.differences[:PROBES]]
