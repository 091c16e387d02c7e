"""What is kept of a final model's results besides its evaluation: their details, and the test file's."""

from typing import Any

from truestep.config.as_json import finite_or_null
from truestep.loop.context import Context, state_of
from truestep.loop.record.own_files import EVAL_DETAILS, TEST_DETAILS, TEST_RESULTS
from truestep.loop.resume import generation_flags
from truestep.loop.trainer import Trainer
from truestep.tasks.trial import ModelTrial


def keep_details(trial: ModelTrial, context: Context, results: dict[str, Any], *, again: bool) -> None:
    """Writes the evaluation's details, if the run has planned that file and it is missing, or if `again`."""
    folder = state_of(context).folder
    is_due = again or (EVAL_DETAILS in folder.record.get("files", ()) and not folder.kept(EVAL_DETAILS))
    if trial.data.eval is None or not trial.has_details or not is_due:
        return
    if trial.last_results.get("loss") != results.get("eval_loss"):  # the final model is an earlier step's
        Trainer(trial, context).evaluate()
    folder.keep({EVAL_DETAILS: finite_or_null(trial.details())})


def score_test(trial: ModelTrial, context: Context, *, again: bool) -> dict[str, Any]:
    """Scores the test file. Stored results are reused while the model, the file and the generation flags stay."""
    state, test = state_of(context), trial.data.test
    if test is None:
        return {}
    key = [test.fingerprint, flags] if (flags := generation_flags(state.description)) else test.fingerprint
    results = None if again or state.folder.record.get("tested") != key else state.folder.kept(TEST_RESULTS)
    if results is None:
        with trial.evaluating_on(test):
            figures = Trainer(trial, context).evaluate()
        results = finite_or_null({name.replace("eval_", "test_", 1): value for name, value in figures.items()})
        details = {TEST_DETAILS: finite_or_null(trial.details())} if trial.has_details else {}
        state.folder.keep({TEST_RESULTS: results} | details, tested=key)
    state.display.evaluation(state.folder.record.get("final_step", 0), results)
    return results
