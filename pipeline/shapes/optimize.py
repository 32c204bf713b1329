"""One module for several shapes of a model."""

import time
from collections.abc import Sequence
from dataclasses import replace

from korch.dialects.errors import KorchError
from korch.pipeline.check.module import Judge
from korch.pipeline.contest import Contest, Source
from korch.pipeline.frontends import Model
from korch.pipeline.optimized import Entrant, Optimized
from korch.pipeline.plan import Plan, plans_of
from korch.pipeline.runtime import describe
from korch.pipeline.shapes.merge import check_stateless, common_specs, input_sizes, merge
from korch.pipeline.shipping import optimize_model
from korch.pipeline.spool import Spool
from korch.pipeline.tuner import Tuner


def optimize_shapes(models: Sequence[Model], tuner: Tuner) -> Optimized:
    """Optimize each shape on its own, join the modules, and check each shape again in the joined one."""
    device, settings, store = tuner.device, tuner.settings, tuner.weights
    check_stateless(models[0].module.operation)
    inputs, outputs = common_specs([each.inputs for each in models]), common_specs([each.outputs for each in models])
    judges = [Judge(model, device.target.precision, tuner.cache) for model in models]
    plans: list[Plan] = []
    sources = []
    for number, (model, judge) in enumerate(zip(models, judges)):
        budget_s = settings.budget_s and settings.budget_s / len(models)
        own = replace(
            settings, budget_s=budget_s, from_plan=settings.from_plan and plans_of(settings.from_plan)[number]
        )
        part = optimize_model(model, replace(tuner, settings=own, started=time.monotonic()), judge)
        plans.append(part.plan or {})
        sources.append(part.source.clone(ip=False).operation)
        store.externalize(sources[-1])
        del part  # Its files go with it.

    settings.progress("Joining the shapes", 0, 0)
    joined = merge(sources, models)
    describe(joined, inputs, outputs, device, shapes=list(map(input_sizes, models)), has_archive=tuner.has_archive)
    if not tuner.has_archive:
        store.embed(joined)
    contest = Contest(device, tuner.workers, tuner.cache, ())
    source = Source(joined, store)
    entrant = Entrant(source, contest.compile(source))
    if isinstance(entrant.code, str):
        raise KorchError(f"the module with all the shapes does not compile: {entrant.code}")
    entrant.archive = store.archive(joined) if tuner.has_archive else None

    def fault_of(code: Spool | str) -> str | None:
        if isinstance(code, str):
            return code
        for model, judge, plan in zip(models, judges, plans):
            if plan["error"] is None:  # It cannot be run here.
                continue
            results = replace(contest, inputs=model.samples).outputs(code, entrant.archive)
            if fault := results if isinstance(results, str) else judge(results).fault:
                return fault
        return None

    if fault := fault_of(entrant.code):
        raise KorchError(f"the module with all the shapes did not come out right: {fault}")
    if device.replays:
        replayed = contest.compile(source, replayed=True)
        note = fault_of(replayed)
        entrant.code = entrant.code if note else replayed
        plans = [plan | {"replay_note": note} for plan in plans]
    return Optimized(entrant, plans[0] | {"further_shapes": plans[1:]}, tuner.listings)
