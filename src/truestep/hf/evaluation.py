"""Evaluation and prediction, in the batches and the order that transformers' Trainer has on one process."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from accelerate.utils import convert_to_fp32, send_to_device
from transformers import EvalPrediction
from transformers.trainer_pt_utils import EvalLoopContainer
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize

from truestep.data.batching.plan import Limits
from truestep.data.batching.seeds import seed_generators
from truestep.data.example import IGNORED
from truestep.hf.collation import Collator
from truestep.hf.loss import check_loss, collator_of, sampled
from truestep.hf.loss_check import LossFacts
from truestep.hf.order import Rows
from truestep.hf.planner import CollatingPlanner, Weighted
from truestep.loop import signals
from truestep.loop.steps.examples import ExampleSource, is_stream
from truestep.loop.trial import Trial


class CutShort(Exception):
    """A signal came during an evaluation in training."""


class _BatchResult(NamedTuple):
    examples: int
    weight: float
    loss: float | None
    predictions: Any
    labels: Any
    inputs: Any


def evaluation_loop(
    trainer: Any, loader: Any, *, loss_only: bool, ignore_keys: Any, prefix: str, keeps_rows: bool
) -> EvalLoopOutput:
    """Evaluates on the loader's data. With `keeps_rows`, rows are kept even if metrics are computed batch by batch."""
    args, examples, losses, metrics = trainer.args, 0, [], {}
    kept = {
        name: EvalLoopContainer(args.eval_do_concat_batches, IGNORED) for name in ("losses", *_BatchResult._fields[3:])
    }
    trainer.callback_handler.eval_dataloader = loader
    for result, is_last in _results(trainer, loader, loss_only, ignore_keys):
        examples += result.examples
        losses += [(result.weight, result.loss)] if result.loss is not None else []
        by_example = None if result.loss is None else torch.full((result.examples,), result.loss)
        rows = result._asdict() | {"losses": by_example}
        if args.batch_eval_metrics and _can_score(trainer, rows):
            metrics = trainer.compute_metrics(_prediction(args, rows), compute_result=is_last)
        for name, container in kept.items():
            if rows[name] is not None and (keeps_rows or not args.batch_eval_metrics):
                container.add(rows[name])
        trainer.control = trainer.callback_handler.on_prediction_step(args, trainer.state, trainer.control)
    rows = {name: container.get_arrays() for name, container in kept.items()}
    if not args.batch_eval_metrics and _can_score(trainer, rows):
        metrics = trainer.compute_metrics(_prediction(args, rows))
    metrics = dict(denumpify_detensorize(metrics or {}))
    if losses:
        loss = {f"{prefix}_loss": _mean(losses, args.logging_nan_inf_filter)}
        metrics = loss | metrics | loss  # the loss comes first, and overrides one from compute_metrics
    named = {name if name.startswith(f"{prefix}_") else f"{prefix}_{name}": value for name, value in metrics.items()}
    return EvalLoopOutput(rows["predictions"], rows["labels"], named, examples)


def _results(trainer: Any, loader: Any, loss_only: bool, ignore_keys: Any) -> Iterator[tuple[_BatchResult, bool]]:
    """Yields every batch's result on every rank, together with whether that batch is the last."""
    session, args, size = trainer.session, trainer.args, loader.batch_size
    # Evaluations in training draw alike, so that they can be compared. A script's own calls each draw anew.
    seed = args.seed if trainer.is_in_train else args.seed + next(session.calls)
    engine, ranks, collate = session.engine, session.ranks.mesh.data, collator_of(trainer, loader, seed)
    data, sample = sampled(loader.dataset, seed)
    planner = CollatingPlanner(
        Trial(),
        Limits(size),
        ranks,
        lockstep=True,
        trains=False,
        collate=collate,
        findings=_findings(trainer, collate, sample),
        main_input=getattr(trainer.model, "main_input_name", "input_ids"),
        as_asked=True,
        first_number=0 if is_stream(data) else 1,
    )
    source = ExampleSource(
        data if is_stream(data) else Rows(data, None), size * ranks.size, seed, ranks, "eval_dataset"
    )
    source.plan_ahead, source.workers = planner.plan, args.dataloader_num_workers

    def predict(batch: Weighted, examples: int) -> _BatchResult:
        with trainer.accelerator.alone():
            loss, logits, labels = engine.run(
                lambda model: trainer.prediction_step(model, batch.inputs, loss_only, ignore_keys=ignore_keys)
            )
        logits = convert_to_fp32(logits)
        if logits is not None and trainer.preprocess_logits_for_metrics is not None:
            logits = trainer.preprocess_logits_for_metrics(logits, labels)
        inputs = batch.inputs if args.batch_eval_metrics else batch.inputs.get(planner.main_input)
        rows = send_to_device((logits, labels, inputs if "inputs" in args.include_for_metrics else None), "cpu")
        return _BatchResult(examples, batch.weight, None if loss is None else float(loss), *rows)

    engine.model.eval()  # the model stays in this mode afterwards, as in transformers
    with contextlib.closing(source), torch.no_grad():
        while source.epoch == 0:
            if session.may_cut_short and session.ranks.max([signals.received()])[0]:
                raise CutShort
            (own,) = planner.window(source.next(), 0).micro_batches
            seed_generators(seed, "evaluation", source.position, ranks.rank, device=ranks.device)
            results = [each for each in ranks.allgather(predict(own.batch, own.examples)) if each.examples]
            engine.runtime.note_progress()
            yield from ((each, source.epoch > 0 and each is results[-1]) for each in results)


def _findings(trainer: Any, collate: Collator, sample: list[Any]) -> LossFacts | None:
    """Returns what is known of the loss, if there is one. Training's check counts for batches with the same keys."""
    inputs, names, known = collate(sample[:1], "check", 0), trainer.label_names, trainer.session.findings
    if not trainer.has_own_loss or not (
        all(inputs.get(name) is not None for name in names) if names else trainer.can_return_loss
    ):
        return None
    if (entries := frozenset(inputs)) not in known:
        known[entries] = check_loss(trainer, trainer.session.engine, collate, sample, trains=False)
    return known[entries]


def _can_score(trainer: Any, rows: dict[str, Any]) -> bool:
    return trainer.compute_metrics is not None and rows["predictions"] is not None and rows["labels"] is not None


def _prediction(args: Any, rows: dict[str, Any]) -> EvalPrediction:
    losses = rows["losses"] if "loss" in args.include_for_metrics else None
    return EvalPrediction(rows["predictions"], rows["labels"], inputs=rows["inputs"], losses=losses)


def _mean(losses: list[tuple[float, float]], finite_only: bool) -> float:
    counted = [(weight, loss) for weight, loss in losses if weight and (math.isfinite(loss) or not finite_only)]
    return (
        sum(weight * loss for weight, loss in counted) / sum(weight for weight, _ in counted) if counted else math.nan
    )
